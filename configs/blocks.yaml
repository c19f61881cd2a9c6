# yaml-language-server: $schema=schema.json
# Migrate between two accounts, with credentials from Prefect blocks: Secrets that hold fsspec's options as JSON.
#   SOURCE=s3://training/run DESTINATION=s3://archive/run shardflow run configs/blocks.yaml
flow: migrate
source: ${SOURCE}
destination: ${DESTINATION}
source_options:
  block: secret/training
destination_options:
  block: secret/archive
