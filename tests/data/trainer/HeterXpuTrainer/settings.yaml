trainer: HeterXpuTrainer
worker: Hogwild
thread_num: 8
worker_places: [0, 1]
xpu_start_idx: 3
xpu_end_idx: 17
xpu_send_list: [concat_0.tmp_0]
xpu_recv_list: [fc_2.tmp_1, label]
