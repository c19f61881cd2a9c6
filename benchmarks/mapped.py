"""Conversions that fuse, stack, permute or transpose tensors, each beside a direct write of as many bytes."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from benchmarks.direct_write import beside_dd
from benchmarks.rounds import Bench, remove

#: As large as the other benchmarks' checkpoint.
_BYTES = 5.9e9
_COMMON = {"num_hidden_layers": 1, "vocab_size": 1024, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
#: What is done to the tensors, the format that needs it, and a model with the widths of a real one but fewer experts.
_JOBS = (
    ("Fused and stacked", "megatron", "qwen3_moe", {"num_experts": 32}),
    ("Permuted", "torchtitan", "llama", {"intermediate_size": 14336, "num_key_value_heads": 8}),
    ("Transposed", "torchtitan", "gpt_oss", {"num_local_experts": 8}),
)


def _save(root: Path, model_type: str, settings: dict[str, int]) -> Path:
    """transformers saves one layer of random weights, and each further shard repeats it."""
    import transformers

    transformers.logging.disable_progress_bar()
    config = transformers.AutoConfig.for_model(model_type, **_COMMON, **settings)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for weight in model.to_empty(device="cpu").parameters():
        weight.data.view(torch.int16).random_(0x3000, 0x4000)
    model.save_pretrained(root)
    tensors = load_file(first := root / "model.safetensors")
    layer = {name: tensor for name, tensor in tensors.items() if ".layers.0." in name}
    layers, files = round(_BYTES / sum(tensor.nbytes for tensor in layer.values())), {}
    for index in range(layers):
        shard = {name.replace(".0.", f".{index}.", 1): tensor for name, tensor in layer.items()} if index else tensors
        save_file(shard, path := root / f"model-{index + 1:05}-of-{layers:05}.safetensors", {"format": "pt"})
        files |= dict.fromkeys(shard, path.name)
    first.unlink()
    (root / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    whole = _COMMON | settings | {"num_hidden_layers": layers, "architectures": [type(model).__name__]}
    transformers.AutoConfig.for_model(model_type, **whole, dtype="bfloat16").save_pretrained(root)
    return root


def mapped(bench: Bench) -> None:
    hub, run, back = (bench.scratch / name for name in ("hub", "run", "back"))
    for what, format, model_type, settings in _JOBS:
        _save(hub, model_type, settings)
        beside_dd(bench, f"{what}: {model_type} to {format}", "reshape", hub, run, "--format", format)
        to_the_hub = "--hf", model_type, "--model-config", str(hub / "config.json")
        beside_dd(bench, f"{what}: {format} to {model_type}", "export", run, back, *to_the_hub, equal_to=hub)
        remove(hub, run, back)
