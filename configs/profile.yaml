# yaml-language-server: $schema=schema.json
# Report where a run's time went.
#   TRACES=s3://training/run/traces DESTINATION=report shardflow run configs/profile.yaml
flow: profile
source: ${TRACES}
destination: ${DESTINATION}
