# yaml-language-server: $schema=schema.json
# Copy a checkpoint, or a tree of them, to another store.
#   SOURCE=s3://training/run DESTINATION=gs://archive/run shardflow run configs/migrate.yaml
flow: migrate
source: ${SOURCE}
destination: ${DESTINATION}
workers: 8
