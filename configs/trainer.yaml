# yaml-language-server: $schema=schema.json
# Write a Paddle trainer descriptor. `source` is the settings, or a file of them.
#   DESTINATION=descriptor shardflow run configs/trainer.yaml
flow: trainer
source:
  trainer: MultiTrainer
  worker: Hogwild
  thread_num: 4
destination: ${DESTINATION}
