"""Fits y = 3a - 2b with Paddle's CPU executor, driven by the descriptor in the given file, and prints the weights."""

import json
import os
import sys
import tempfile
from pathlib import Path

# Under Paddle 3's default IR, training from a dataset fails with any descriptor.
os.environ["FLAGS_enable_pir_api"] = "0"  # noqa: SIM112

import numpy as np
import paddle

descriptor = Path(sys.argv[1]).read_bytes()
paddle.enable_static()
x, y = paddle.static.data("x", [-1, 2], "float32"), paddle.static.data("y", [-1, 1], "float32")
zero = paddle.ParamAttr("w", paddle.nn.initializer.Constant(0))
paddle.optimizer.SGD(0.1).minimize(
    paddle.mean(paddle.square(paddle.static.nn.fc(x, 1, weight_attr=zero, bias_attr=False) - y))
)
executor, scope = paddle.static.Executor(paddle.CPUPlace()), paddle.static.global_scope()
executor.run(paddle.static.default_startup_program())
with tempfile.TemporaryDirectory() as folder:
    files, random = [f"{folder}/part-{index}" for index in range(2)], np.random.default_rng(0)
    for file in files:  # For each variable, a count and then that many values.
        Path(file).write_text("".join(f"2 {a} {b} 1 {3 * a - 2 * b}\n" for a, b in random.normal(size=(800, 2))))
    data = paddle.distributed.QueueDataset()
    data.init(batch_size=8, thread_num=2, use_var=[x, y], pipe_command="cat")
    data.set_filelist(files)
    # Paddle's public train_from_dataset takes no descriptor.
    data._prepare_to_run()
    core = executor._default_executor
    trainer = core.init_for_dataset(paddle.static.default_main_program().desc, descriptor, scope, data.dataset)
    core.run_from_dataset(trainer)
    core.release_trainer(trainer)
    data._finish_to_run()
print(json.dumps(np.array(scope.find_var("w").get_tensor()).ravel().tolist()))
