# yaml-language-server: $schema=schema.json
# Reshape a checkpoint for a cluster's free GPUs, and write the launcher files.
#   SOURCE=s3://training/run CLUSTER=cluster.json DESTINATION=s3://training/next shardflow run configs/relaunch.yaml
flow: relaunch
source: ${SOURCE}
destination: ${DESTINATION}
cluster: ${CLUSTER}
