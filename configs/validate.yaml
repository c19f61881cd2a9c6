# yaml-language-server: $schema=schema.json
# Read a checkpoint in full, and fail if it is damaged.
#   SOURCE=s3://training/run shardflow run configs/validate.yaml
flow: validate
source: ${SOURCE}
deep: true
