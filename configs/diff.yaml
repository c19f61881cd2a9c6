# yaml-language-server: $schema=schema.json
# Measure how far each tensor moved between two checkpoints.
#   SOURCE=s3://training/run/global_step100 DESTINATION=s3://training/run/global_step200 shardflow run configs/diff.yaml
flow: diff
source: ${SOURCE}
destination: ${DESTINATION}
