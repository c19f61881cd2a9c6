# yaml-language-server: $schema=schema.json
# Average the newest checkpoints of a run. Without `last`, `sources` lists the checkpoints themselves.
#   SOURCE=s3://training/run DESTINATION=s3://models/run-average shardflow run configs/average.yaml
flow: average
sources: ${SOURCE}
destination: ${DESTINATION}
last: ${LAST:-2}
dtype: bf16
