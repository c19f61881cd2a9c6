# yaml-language-server: $schema=schema.json
# Resize a checkpoint for another number of GPUs.
#   SOURCE=s3://training/run DESTINATION=s3://training/run-dp8 DP=8 shardflow run configs/reshape.yaml
flow: reshape
source: ${SOURCE}
destination: ${DESTINATION}
dp: ${DP:-8}
memory: 1 GiB
