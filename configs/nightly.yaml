# yaml-language-server: $schema=schema.json
# Every night, export the checkpoints of every 1,000th step.
#   SOURCE=s3://training DESTINATION=s3://models shardflow serve configs/nightly.yaml
flow: export
source: ${SOURCE}
destination: ${DESTINATION}
dtype: bf16
sweep:
  every: 1000
  quiet_period: 5m
schedule:
  cron: 0 2 * * *
  timezone: Europe/Berlin
