# yaml-language-server: $schema=schema.json
# Export a checkpoint when its job calls shardflow.notify(URL). The hourly sweep catches a lost event.
#   SOURCE=s3://training DESTINATION=s3://models shardflow serve configs/on_save.yaml
flow: export
source: ${SOURCE}
destination: ${DESTINATION}
dtype: bf16
trigger: true
on_failure: ${ALERTS:-} # A webhook's URL, or a Prefect block such as slack-webhook/training.
schedule:
  interval: 1h
