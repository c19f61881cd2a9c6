trainer: MultiTrainer
worker: Hogwild
thread_num: 1
