#!/usr/bin/env python
"""Train or resume a tiny tied Llama on CPU, under FSDP2 with DCP or under DeepSpeed, and record its live state.

Each line of standard input is a JSON object of `Job`'s fields, and is answered by a line with its exit status.
A job writes OUT/expected.safetensors and OUT/case.json as make_checkpoint.py does. FSDP2 saves to OUT/checkpoint
unless it resumed.
"""

import dataclasses
import datetime
import json
import multiprocessing
import multiprocessing.connection
import os
import sys
import tempfile
from pathlib import Path

from make_checkpoint import GLOBAL_BATCH, SEQ, VOCAB, deepspeed, token_loss

# isort: split
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state
from safetensors.torch import save_file
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard
from transformers import LlamaConfig, LlamaForCausalLM

STEPS, MOMENTS = 3, ("exp_avg", "exp_avg_sq")


@dataclasses.dataclass
class Job:
    out: str
    dp: int
    resume: str | None = None
    #: The path of a DeepSpeed config. Without one the job uses FSDP2.
    ds_config: str | None = None
    #: A 2-row parameter and an integer buffer, as fsdp2_dcp_fp32_dp3 has.
    extras: bool = False
    #: Freeze the attention's output projections, and hand them to the optimizer all the same.
    frozen: bool = False
    dtype: str = "float32"
    #: FSDP2 only: replicas of the sharded model, matrices cut by columns, and how the state dict is saved.
    replicas: int = 1
    by_columns: bool = False
    flatten: bool = False
    collectives: bool = True
    model_key: str = "model"
    optimizer_key: str = "optimizer"


def build(job):
    """A resumed job starts from other values, so a missed load shows."""
    torch.manual_seed(bool(job.resume))
    sizes = dict(hidden_size=16, intermediate_size=22, num_hidden_layers=2, head_dim=4, num_key_value_heads=2)
    config = LlamaConfig(vocab_size=VOCAB, num_attention_heads=4, use_cache=False, tie_word_embeddings=True, **sizes)
    model = LlamaForCausalLM(config).to(getattr(torch, job.dtype))
    if job.extras:
        model.gate = torch.nn.Parameter(torch.randn(2, 5))
        model.register_buffer("order", torch.randperm(SEQ))
        model.register_forward_hook(lambda module, _, output: output.logits * (1 + module.gate.mean()))
    for name, parameter in model.named_parameters():
        parameter.requires_grad = not (job.frozen and "o_proj" in name)
    return model


def adamw(model, job):
    groups = [
        dict(params=[p for p in model.parameters() if p.dim() > 1], weight_decay=0.1),
        dict(params=[p for p in model.parameters() if p.dim() == 1], weight_decay=0.0),
    ]
    return torch.optim.AdamW(groups, lr=0.5 if job.resume else 0.01)  # The checkpoint must replace it.


def loss_of(model, step, job):
    rng = torch.Generator().manual_seed(step)
    batch = torch.randint(VOCAB, (GLOBAL_BATCH, SEQ + 1), generator=rng).chunk(job.dp)[dist.get_rank()]
    output = model(batch[:, :-1].contiguous())
    return token_loss(getattr(output, "logits", output), batch[:, 1:])


def mean(loss):
    total = loss.detach().clone()
    dist.all_reduce(total)
    return float(total) / dist.get_world_size()


def under_fsdp(model, job):
    mesh = init_device_mesh("cpu", (job.dp,))
    if job.replicas > 1:
        mesh = init_device_mesh("cpu", (job.replicas, job.dp // job.replicas), mesh_dim_names=("copy", "shard"))
    placement = (lambda parameter: Shard(parameter.dim() - 1)) if job.by_columns else None
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh, shard_placement_fn=placement)
    optimizer = adamw(model, job)
    options = StateDictOptions(flatten_optimizer_state_dict=job.flatten)

    def train(step):
        loss = loss_of(model, step, job)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return mean(loss)

    for step in range(0 if job.resume else STEPS):
        train(step)
    state = dict(zip((job.model_key, job.optimizer_key), get_state_dict(model, optimizer, options=options)))
    if job.resume:
        dcp.load(state, checkpoint_id=job.resume)
        saved = dict(model_state_dict=state[job.model_key], optim_state_dict=state[job.optimizer_key])
        set_state_dict(model, optimizer, **saved, options=options)
    else:
        dcp.save(state, checkpoint_id=Path(job.out, "checkpoint"), use_collectives=job.collectives)
    live = {}
    for name, parameter in model.named_parameters():
        live[("fp32/" if parameter.requires_grad else "frozen/") + name] = parameter.full_tensor()
        if parameter.requires_grad:
            live |= {f"{key}/{name}": optimizer.state[parameter][key].full_tensor() for key in MOMENTS}
    return live, optimizer, train, {}


def under_deepspeed(model, job):
    deepspeed.init_distributed("gloo")
    optimizer = adamw(model, job)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=job.ds_config)
    if engine.load_checkpoint(job.resume)[0] is None:
        raise RuntimeError(f"DeepSpeed loaded nothing from {job.resume}")
    if hasattr(engine.optimizer, "_hp_optimizer_states_linked"):
        engine.optimizer._hp_optimizer_states_linked = False
        engine.optimizer._lazy_init_hp_params_optimizer_state()

    def train(step):
        loss = loss_of(engine, step, job)
        engine.backward(loss)
        engine.step()
        return mean(loss)

    live = {}
    for name, parameter in model.named_parameters():
        with deepspeed.zero.GatheredParameters([parameter]):
            live[("weight/" if parameter.requires_grad else "frozen/") + name] = parameter.detach().clone()
        if parameter.requires_grad:
            live["fp32/" + name] = safe_get_full_fp32_param(parameter)
            live |= {f"{key}/{name}": safe_get_full_optimizer_state(parameter, key) for key in MOMENTS}
    scaler = engine.optimizer.loss_scaler
    facts = dict(step=engine.global_steps, loss_scale=scaler.cur_scale, dynamic=scaler.dynamic)
    return live, optimizer, train, facts | dict(scheduler=engine.lr_scheduler and engine.lr_scheduler.state_dict())


def run_rank(rank, job, rendezvous):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(job.dp), LOCAL_SIZE=str(job.dp))
    patience = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", init_method=f"file://{rendezvous}", rank=rank, world_size=job.dp, timeout=patience)
    model = build(job)
    live, optimizer, train, case = (under_deepspeed if job.ds_config else under_fsdp)(model, job)
    live |= {"buffer/order": model.order} if job.extras else {}
    live = {key: tensor.detach().clone(memory_format=torch.contiguous_format) for key, tensor in live.items()}
    case["adam_steps"] = sorted({int(state["step"]) for state in optimizer.state.values()})
    case["param_groups"] = [{k: g[k] for k in ("lr", "betas", "eps", "weight_decay")} for g in optimizer.param_groups]
    case["next_losses"] = [train(STEPS + step) for step in range(2)]
    if rank == 0:
        save_file(live, Path(job.out, "expected.safetensors"))
        Path(job.out, "case.json").write_text(json.dumps(case))
    dist.barrier()


def run(job):
    """Fork one process per rank, and stop them all as soon as one fails."""
    Path(job.out).mkdir(parents=True, exist_ok=True)
    fork = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as scratch:
        ranks = [fork.Process(target=run_rank, args=(rank, job, Path(scratch, "store"))) for rank in range(job.dp)]
        for process in ranks:
            process.start()
        while (alive := [p for p in ranks if p.is_alive()]) and not any(p.exitcode for p in ranks):
            multiprocessing.connection.wait([p.sentinel for p in alive], timeout=1)
        for process in ranks:
            process.kill()
            process.join()
    return int(any(p.exitcode for p in ranks))


if __name__ == "__main__":
    for line in sys.stdin:
        print(f"status {run(Job(**json.loads(line)))}", flush=True)
