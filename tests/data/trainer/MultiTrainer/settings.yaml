trainer: MultiTrainer
worker: Hogwild
thread_num: 4
debug: false
thread_barrier: false
fetch_config:
  fetch_var_names: [loss, auc]
  fetch_var_str_format: ['损失 "loss"', auc]
  print_period: 10
dump_fields: [fc_0.tmp_1]
dump_fields_path: dump/day1
dump_fields_mode: a
dump_param: [fc_0.w_0]
dump_file_num: 4
dump_converter: gzip
user_define_dump_filename: part
is_dump_in_simple_mode: true
dump_num_decimals: 6
enable_random_dump: true
dump_interval: 500
random_with_lineid: true
