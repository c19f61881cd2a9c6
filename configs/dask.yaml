# yaml-language-server: $schema=schema.json
# Reshape on a Dask cluster. `memory` and `workers` hold for each of its worker processes.
#   SOURCE=s3://training/run DESTINATION=s3://training/run-dp64 SCHEDULER=tcp://10.0.0.5:8786 shardflow run configs/dask.yaml
flow: reshape
source: ${SOURCE}
destination: ${DESTINATION}
dp: ${DP:-64}
memory: 2 GiB
workers: 8
dask_scheduler: ${SCHEDULER}
