"""A training script as a launcher starts it: it has only its environment and what a relaunch wrote.

resume_job.py CASE RELAUNCHED OUT writes the resumed state, the next losses, and where each rank ran.
"""

import datetime
import json
import os
import sys
from pathlib import Path

LAUNCHED = dict(os.environ)

import make_checkpoint as oracle
import torch
import torch.distributed as dist
from safetensors.torch import save_file


def step(engine, number):
    """The oracle's global batch, cut into the micro-batches that the config asks for."""
    batch = torch.randint(oracle.VOCAB, (12, oracle.SEQ + 1), generator=torch.Generator().manual_seed(number))
    parts = batch.chunk(dist.get_world_size())[dist.get_rank()].split(engine.train_micro_batch_size_per_gpu())
    total = torch.zeros(())
    for part in parts:
        loss = oracle.token_loss(engine(part[:, :-1].contiguous()), part[:, 1:].contiguous())
        engine.backward(loss)
        engine.step()
        total += loss.detach() / len(parts)
    dist.all_reduce(total)
    return float(total) / dist.get_world_size()


def main():
    case, root, out = (Path(argument) for argument in sys.argv[1:] if not argument.startswith("--local_rank"))
    rank, world = int(LAUNCHED["RANK"]), int(LAUNCHED["WORLD_SIZE"])
    # torch's own rendezvous listens on every interface, so the ranks meet in a file.
    store = dist.FileStore(str(out / "rendezvous"), world)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=world, timeout=datetime.timedelta(seconds=240))
    oracle.deepspeed.init_distributed("gloo")
    c = oracle.parse_args([str(out), "--like", str(case), "--dp", str(world)])
    vars(c).update(oracle.SIZES[c.model], grid=oracle.Grid(1, world, 1), padded_vocab=oracle.VOCAB, ep_rank=0)
    model = oracle.build_model(c)
    c.full_shapes = {name: parameter.shape for name, parameter in model.named_parameters()}
    engine, *_ = oracle.deepspeed.initialize(
        model=model, model_parameters=oracle.param_groups(model, c), config=str(root / "launch" / "ds_config.json")
    )
    engine.load_checkpoint(str(root))
    state, _ = oracle.whole_state(engine, c)
    save_file(state, out / f"state-{rank}.safetensors")
    losses = [step(engine, engine.global_steps) for _ in range(oracle.NEXT_STEPS)]
    facts = dict(
        host=LAUNCHED["SHARDFLOW_HOST"], losses=losses, steps=engine.global_steps, samples=engine.global_samples
    )
    (out / f"rank-{rank}.json").write_text(json.dumps(facts))
    dist.barrier()


if __name__ == "__main__":
    main()
