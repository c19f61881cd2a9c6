# yaml-language-server: $schema=schema.json
# Compare a checkpoint with a conversion of it.
#   SOURCE=s3://training/run DESTINATION=s3://training/run-dp8 shardflow run configs/verify.yaml
flow: verify
source: ${SOURCE}
destination: ${DESTINATION}
