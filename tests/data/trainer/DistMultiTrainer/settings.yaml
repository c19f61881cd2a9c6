trainer: DistMultiTrainer
worker: DownpourLite
thread_num: 12
mpi_rank: 3
mpi_size: 8
use_cvm: true
no_cvm: false
scale_sparse_gradient_with_batch_size: false
scale_datanorm: 0.1
dump_slot: true
check_nan_var_names: [loss]
loss_names: [loss, aux]
fleet_desc: |
  print_period: 7
adjust_ins_weight_config:
  need_adjust: true
  nid_slot: 6002
  nid_adjw_threshold: 1000
  nid_adjw_ratio: 20.5
  ins_weight_slot: w
copy_table_config:
  need_copy: true
  batch_num: 50
  src_sparse_tables: [0, 1]
  dest_sparse_tables: [2, 3]
  src_dense_tables: 4
  dest_dense_tables: 5
  src_var_list: a
  dest_var_list: [b]
  table_dependency_map: {2: [0], 3: 1}
  enable_dependency: true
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
