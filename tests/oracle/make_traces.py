"""Profiles two windows of a real DDP run on two ranks, of which rank 1 sleeps: make_traces.py FOLDER."""

import os
import sys
import tempfile
import time

os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"

import torch
import torch.distributed as dist
from torch import profiler


def train(rank, folder, meeting):
    dist.init_process_group("gloo", init_method=f"file://{meeting}/store", rank=rank, world_size=2)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(32, 8))
    for _ in range(2):  # DDP rebuilds its buckets once.
        model(torch.ones(4, 32)).sum().backward()
    with profiler.profile(
        schedule=profiler.schedule(wait=0, warmup=1, active=3, repeat=2),
        on_trace_ready=profiler.tensorboard_trace_handler(folder, use_gzip=True),
        record_shapes=True,
        with_stack=True,
        profile_memory=True,
    ) as recording:
        for _ in range(8):
            time.sleep(0.3 * rank)
            model(torch.ones(4, 32)).sum().backward()
            recording.step()
    dist.destroy_process_group()


if __name__ == "__main__":
    import torch._dynamo  # DDP imports it, which takes seconds: once is enough.

    with tempfile.TemporaryDirectory() as meeting:
        torch.multiprocessing.start_processes(train, (sys.argv[1], meeting), nprocs=2, start_method="fork")
