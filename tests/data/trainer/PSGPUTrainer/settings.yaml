trainer: PSGPUTrainer
worker: Hogwild
thread_num: 4
worker_places: [0, 1, 2, 3]
use_ps_gpu: true
use_gpu_graph: true
downpour_param:
  stat_var_names: [auc_stat_pos]
  program_config:
    - program_id: "1001"
      push_sparse_table_id: [0]
      push_dense_table_id: [1]
      pull_sparse_table_id: [0]
      pull_dense_table_id: [1]
pull_dense_param:
  dense_table:
    - {table_id: 1, dense_value_name: [fc_0.w_0, fc_0.b_0]}
