"""Runs of several saves in each framework's layout, made from the real checkpoints in tests/data."""

import shutil

from tests.support.cases import DATA, root_of

_NATIVE = DATA.parent / "torch_native"
#: For each kind: what to copy, the name of a save, and its format.
SAVES = {
    "deepspeed": (root_of("z2_bf16_dp3") / "global_step3", "global_step{}", "deepspeed"),
    "trainer": (DATA / "hf_trainer_z3_bf16_dp2/checkpoint/checkpoint-4", "checkpoint-{}", "deepspeed"),
    "universal": (DATA.parent / "stored/universal-1/global_step3", "global_step{}_universal", "universal"),
    "dcp": (DATA / "fsdp2_dcp_fp32_dp3/checkpoint", "step-{}", "dcp"),
    "megatron": (DATA.parent / "megatron/qwen3_dp3_buckets/checkpoint/iter_0000003", "iter_{:07d}", "megatron"),
    "verl": (_NATIVE / "verl_fsdp1_llama_dp3/checkpoint/global_step_3", "global_step_{}", "verl"),
    "shards": (_NATIVE / "titan_qwen3_moe_hf_shards/checkpoint/step-3/sharded", "step-{}", "safetensors_shards"),
    "file": (DATA / "z2_bf16_dp3/expected.safetensors", "step{}.safetensors", "safetensors"),
}


def save(kind, run, step):
    source, name, _ = SAVES[kind]
    run.mkdir(parents=True, exist_ok=True)
    (shutil.copytree if source.is_dir() else shutil.copy)(source, run / name.format(step))
    return run / name.format(step)


def largest_file(save):
    """The largest of the files that hold its tensors."""
    files = (path for path in (save, *save.rglob("*")) if path.suffix in (".pt", ".distcp", ".safetensors"))
    return max(files, key=lambda path: ("zero" in path.parts, path.stat().st_size))
