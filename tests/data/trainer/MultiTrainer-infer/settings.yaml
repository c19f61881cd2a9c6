trainer: MultiTrainer
worker: Hogwild
infer: true
thread_num: 2
