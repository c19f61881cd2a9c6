"""Merging a LoRA adapter, beside loading the model and merging it with PEFT, and beside a bare write."""

import json
import sys
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file

from benchmarks.local import MEMORY_LIMIT_MIB
from benchmarks.quantization import BARE_WRITE, HIDDEN, INNER, SHAPES
from benchmarks.rounds import Bench, remove, shardflow, warm

#: With the embedding and the head, the base has 2.1 GB in bfloat16.
_LAYERS, _VOCABULARY, _RANK = 16, 8192, 16


def _sources(bench: Bench, layers: int) -> Path:
    """A Llama, and an adapter on each of its projections."""
    root = bench.folder / f"merging-{layers}"
    if (root / "base" / "config.json").exists():
        return root
    for name in ("adapter", "base"):
        (root / name).mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    one_layer = {name: (0.02 * torch.randn(shape)).bfloat16() for name, shape in SHAPES.items()}
    one_layer |= {f"{name}_layernorm": torch.ones(HIDDEN).bfloat16() for name in ("input", "post_attention")}
    base = {name: torch.randn(_VOCABULARY, HIDDEN).bfloat16() for name in ("model.embed_tokens", "lm_head")}
    base["model.norm"], adapter = torch.ones(HIDDEN).bfloat16(), {}
    for layer in (f"model.layers.{at}" for at in range(layers)):
        base |= {f"{layer}.{name}": tensor.clone() for name, tensor in one_layer.items()}
        for name, (rows, columns) in SHAPES.items():
            adapter[f"base_model.model.{layer}.{name}.lora_A.weight"] = 0.02 * torch.randn(_RANK, columns)
            adapter[f"base_model.model.{layer}.{name}.lora_B.weight"] = 0.02 * torch.randn(rows, _RANK)
    save_file({f"{name}.weight": tensor for name, tensor in base.items()}, root / "base" / "model.safetensors")
    save_file(adapter, root / "adapter" / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "r": _RANK, "lora_alpha": 2 * _RANK, "target_modules": list(SHAPES)}
    (root / "adapter" / "adapter_config.json").write_text(json.dumps(settings))
    config = {"model_type": "llama", "dtype": "bfloat16", "vocab_size": _VOCABULARY, "num_hidden_layers": layers}
    config |= {"hidden_size": HIDDEN, "intermediate_size": INNER, "num_attention_heads": 16, "num_key_value_heads": 8}
    (root / "base" / "config.json").write_text(json.dumps(config))
    return root


def _require_close(ours: Path, theirs: Path) -> None:
    """PEFT's float32 sums differ in their last bit, which now and then rounds to the neighbouring bfloat16."""
    with safe_open(ours, "pt") as found, safe_open(theirs, "pt") as wanted:
        names = sorted(wanted.keys())
        pairs = ([file.get_tensor(name) for file in (found, wanted)] for name in names)
        if sorted(found.keys()) != names or not all(
            (differs := one != other).sum() <= one.numel() // 1000
            and torch.allclose(one[differs].float(), other[differs].float(), rtol=2**-7, atol=1e-7)
            for one, other in pairs
        ):
            sys.exit("The two outputs differ.")


def merging(bench: Bench, layers: int = _LAYERS) -> None:
    root, (ours, theirs, bare) = _sources(bench, layers), (bench.scratch / name for name in ("ours", "theirs", "bare"))
    weights = root / "base" / "model.safetensors"

    def after_round() -> None:
        _require_close(ours / weights.name, theirs / weights.name)
        remove(ours, theirs, bare)
        warm(root)

    warm(root)
    contenders = {
        "shardflow export": shardflow("export", root / "adapter", ours, "--merge-lora", "--base", root / "base"),
        "PEFT's merge_and_unload": [sys.executable, "-m", "benchmarks.merging", root, theirs],
        "a bare write of the output": [sys.executable, "-S", "-c", BARE_WRITE, weights, bare],
    }
    title = f"a LoRA merge of rank {_RANK}"
    mine, peer, write = bench.race(f"{title}, {weights.stat().st_size / 1e9:.1f} GB", contenders, after_round)
    faster = peer.wall_s / mine.wall_s
    found = f"{faster:.1f} times as fast, and {mine.wall_s / write.wall_s:.2f} times a bare write's time"
    bench.target(f"{title} twice as fast as PEFT", faster >= 2, found)
    bench.target(f"{title} in {MEMORY_LIMIT_MIB} MiB", mine.peak_mib <= MEMORY_LIMIT_MIB, f"{mine.peak_mib:.0f} MiB")


def _merge_with_peft(root: Path, destination: Path) -> None:
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(root / "base"), root / "adapter")
    model.merge_and_unload().save_pretrained(destination, max_shard_size="100GB")


if __name__ == "__main__":
    _merge_with_peft(*map(Path, sys.argv[1:]))
