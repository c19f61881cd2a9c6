trainer: HeterPipelineTrainer
worker: HeterSection
thread_num: 2
trainers: [2, 4, 2]
trainer_id: 1
heter_section_param:
  num_microbatches: 8
  pipeline_stage: 1
  num_pipeline_stages: 3
  section_config: {program_desc: section_program.bin}
