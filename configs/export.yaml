# yaml-language-server: $schema=schema.json
# Export the weights as bf16 safetensors.
#   SOURCE=s3://training/run DESTINATION=s3://models/run shardflow run configs/export.yaml
flow: export
source: ${SOURCE}
destination: ${DESTINATION}
dtype: bf16
max_shard_size: 5 GB
