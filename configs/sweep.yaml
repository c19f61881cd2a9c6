# yaml-language-server: $schema=schema.json
# Export each run's three newest checkpoints.
#   SOURCE=s3://training DESTINATION=s3://models shardflow sweep configs/sweep.yaml
flow: export
source: ${SOURCE}
destination: ${DESTINATION}
dtype: bf16
sweep:
  newest: 3
