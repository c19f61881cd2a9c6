# yaml-language-server: $schema=schema.json
# Choose a GPU for each rank, from the traffic in traces.
#   CLUSTER=cluster.json TRACES=s3://training/run/traces DESTINATION=launch shardflow run configs/place.yaml
flow: place
source: ${CLUSTER}
destination: ${DESTINATION}
traces: ${TRACES}
