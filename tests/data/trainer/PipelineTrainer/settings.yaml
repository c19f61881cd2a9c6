trainer: PipelineTrainer
worker: Section
thread_num: 1
section_param:
  num_microbatches: 16
  pipeline_stage: 2
  num_pipeline_stages: 4
  schedule_mode: 1F1B
  section_config: {program_desc: section_program.bin, place_id: 2}
