#!/usr/bin/env python
"""Resume checkpoints in the real transformers Trainer, under DeepSpeed on CPU.

    run_trainer.py JOBS

JOBS is a JSON list of objects with `resume`, `out`, `dp`, `stage` and, if wanted, `lora_base` (a safetensors file),
`universal` and `save_at` (a step).
Each job writes OUT/expected.safetensors, the live state before its first step, and OUT/case.json.
"""

import argparse
import datetime
import json
import multiprocessing
import multiprocessing.connection
import os
import sys
import tempfile
from pathlib import Path

import make_checkpoint as oracle
import peft
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, LlamaConfig, Trainer, TrainerCallback, TrainingArguments

CONFIG = Path(__file__).parents[1] / "data/checkpoints/hf_trainer_z3_bf16_dp2/checkpoint/checkpoint-4"
STEPS = 6


def build_model(job):
    """Under ZeRO-3, transformers builds it in zero.Init once the Trainer's arguments exist."""
    model = AutoModelForCausalLM.from_config(LlamaConfig.from_pretrained(CONFIG))
    if "lora_base" not in job:
        return model
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, lora_alpha=4, target_modules=["q_proj", "v_proj"]))
    frozen = load_file(job["lora_base"])
    for name, param in model.named_parameters():
        if not param.requires_grad:
            with oracle.deepspeed.zero.GatheredParameters([param], modifier_rank=0):
                param.data.copy_(frozen[f"frozen/{name}"])
    return model


class Recorder(TrainerCallback):
    trainer = state = case = save_at = None

    def on_step_end(self, args, state, control, **_):
        control.should_save = state.global_step == self.save_at

    def on_step_begin(self, args, state, control, **_):
        if self.state is None:
            engine = self.trainer.model_wrapped
            self.state = oracle.local_state(engine, argparse.Namespace(optimizer="adamw", ep=1, ep_rank=0))
            groups = oracle.inner_optimizer(engine).param_groups
            self.case = dict(
                step=state.global_step,
                param_groups=[{key: group[key] for key in ("lr", "weight_decay")} for group in groups],
            )


def run_rank(rank, job, rendezvous):
    world, out = job["dp"], Path(job["out"])
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world), LOCAL_SIZE=str(world))
    os.environ.update(LOCAL_WORLD_SIZE=str(world), ACCELERATE_USE_DEEPSPEED="true")
    dist.init_process_group(
        "gloo", init_method=f"file://{rendezvous}", rank=rank, world_size=world, timeout=datetime.timedelta(seconds=120)
    )
    oracle.deepspeed.init_distributed("gloo")
    config = dict(
        train_batch_size="auto",
        train_micro_batch_size_per_gpu="auto",
        gradient_accumulation_steps="auto",
        gradient_clipping="auto",
        bf16=dict(enabled="auto"),
        zero_optimization=dict(stage=job["stage"], reduce_bucket_size=4096, allgather_bucket_size=4096),
        checkpoint=dict(load_universal=job.get("universal", False)),
    )
    arguments = TrainingArguments(
        out,
        use_cpu=True,
        bf16=True,
        deepspeed=config,
        per_device_train_batch_size=oracle.GLOBAL_BATCH // world,
        max_steps=STEPS,
        learning_rate=0.01,
        weight_decay=0.1,
        warmup_steps=1,
        logging_steps=1,
        save_strategy="no",
        disable_tqdm=True,
        report_to=[],
    )
    tokens = torch.randint(oracle.VOCAB, (8 * oracle.GLOBAL_BATCH, 8), generator=torch.Generator().manual_seed(0))
    recorder = Recorder()
    recorder.save_at = job.get("save_at")
    data = [dict(input_ids=row, labels=row) for row in tokens]
    recorder.trainer = trainer = Trainer(build_model(job), arguments, train_dataset=data, callbacks=[recorder])
    trainer.train(resume_from_checkpoint=job["resume"])
    if rank == 0:
        losses = {entry["step"]: entry["loss"] for entry in trainer.state.log_history if "loss" in entry}
        save_file(recorder.state, out / "expected.safetensors")
        (out / "case.json").write_text(json.dumps(recorder.case | dict(losses=list(losses.values()))))
    dist.barrier()


def run(job):
    Path(job["out"]).mkdir(parents=True, exist_ok=True)
    fork = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as scratch:
        ranks = [fork.Process(target=run_rank, args=(rank, job, Path(scratch, "store"))) for rank in range(job["dp"])]
        for process in ranks:
            process.start()
        while (alive := [p for p in ranks if p.is_alive()]) and not any(p.exitcode for p in ranks):
            multiprocessing.connection.wait([p.sentinel for p in alive], timeout=1)
        for process in ranks:
            process.kill()
            process.join()
    return not any(p.exitcode for p in ranks)


if __name__ == "__main__":
    sys.exit(not all(map(run, json.loads(sys.argv[1]))))
