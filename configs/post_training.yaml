# yaml-language-server: $schema=schema.json
# Validate, then export, reshape and archive, with profiling beside them. Each step gets a folder of its name.
#   SOURCE=s3://training/run TRACES=s3://training/traces DESTINATION=s3://results/run shardflow run configs/post_training.yaml
flow: post_training
source: ${SOURCE}
destination: ${DESTINATION}
validate:
  deep: true
export:
  dtype: bf16
reshape:
  dp: 2
migrate:
  destination: ${DESTINATION}/archive
profile:
  source: ${TRACES}
