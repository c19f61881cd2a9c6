"""Exports of verl's rank files and of sharded safetensors, beside the usual tools and beside a bare write."""

import json
import sys
from collections.abc import Callable
from pathlib import Path

import torch
import transformers
from safetensors import safe_open
from safetensors.torch import save_file
from tokenizers import Tokenizer, models

from benchmarks.local import MEMORY_LIMIT_MIB
from benchmarks.measure import Command, measure
from benchmarks.rounds import Bench, remove, shardflow, warm

_RANKS = 4
#: 2.2 GB in fp32.
_SIZES = {"num_hidden_layers": 11, "hidden_size": 2048, "intermediate_size": 4096, "vocab_size": 24_000}
_CONSOLIDATE = """
import sys
from safetensors import safe_open
from torch.distributed.checkpoint._consolidate_hf_safetensors import consolidate_safetensors_files
from pathlib import Path
Path(sys.argv[2]).mkdir()
names = safe_open(min(Path(sys.argv[1]).glob("shard-*")), "pt").keys()
consolidate_safetensors_files(sys.argv[1], sys.argv[2], dict.fromkeys(names, 1), num_threads=2)
"""


def make_shards(folder: Path) -> None:
    """A Llama cut by rows, with the header that HuggingFaceStorageWriter gives each rank's file."""
    config = transformers.LlamaConfig(**_SIZES, architectures=["LlamaForCausalLM"])
    with torch.device("meta"):
        shapes = {name: tensor.shape for name, tensor in transformers.LlamaForCausalLM(config).state_dict().items()}
    folder.mkdir(exist_ok=True)
    for rank in range(_RANKS):
        own = {name: torch.rand(shape[0] // _RANKS, *shape[1:]) for name, shape in shapes.items()}
        places = {name: {"saved_offsets": [rank * len(part), 0][: part.dim()]} for name, part in own.items()}
        metadata = {"DCP_VERSION": "1.0", "DCP_SHARDING_INFO": json.dumps(places)}
        save_file(own, folder / f"shard-{rank + 1:05d}-model-00001-of-00001.safetensors", metadata)
    tokenizer = Tokenizer(models.WordLevel({"a": 0}, "a"))  # verl's merger wants one.
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    config.save_pretrained(folder)


def _shards(bench: Bench) -> Path:
    if not ((folder := bench.folder / "safetensors-shards") / "config.json").exists():
        make_shards(folder)
    return folder


def require_same_weights(ours: Path, theirs: Path) -> None:
    with safe_open(ours / "model.safetensors", "pt") as found:
        left = set(found.keys())
        for path in theirs.glob("*.safetensors"):
            with safe_open(path, "pt") as wanted:
                for name in wanted.keys():  # noqa: SIM118
                    left.remove(name)
                    if not torch.equal(found.get_tensor(name), wanted.get_tensor(name)):
                        sys.exit(f"The two outputs differ in {name}.")
    if left:
        sys.exit(f"Only the export has {min(left)}.")


def _race(bench: Bench, source: Path, flags: tuple[str, ...], peer: str, command: Callable[[Path], Command]) -> None:
    ours, theirs, copy = (bench.scratch / name for name in "abc")

    def after_round() -> None:
        require_same_weights(ours, theirs)
        remove(ours, theirs, copy)
        warm(source)

    warm(source)
    contenders = {
        "shardflow export": shardflow("export", source, ours, *flags),
        peer: command(theirs),
        "cp of the output": ["cp", "-R", theirs, copy],
    }
    size = sum(path.stat().st_size for path in source.iterdir())
    mine, other, bare = bench.race(f"Export beside {peer}, {size / 1e9:.1f} GB", contenders, after_round)
    faster, slower = other.wall_s / mine.wall_s, mine.wall_s / bare.wall_s
    found = f"{faster:.1f} times as fast, and {slower:.2f} times cp's time"
    bench.target(f"3 times as fast as {peer}, or within 1.3 times cp", faster >= 3 or slower <= 1.3, found)
    bench.target("at most 512 MiB", mine.peak_mib <= MEMORY_LIMIT_MIB, f"{mine.peak_mib:.0f} MiB")


def verl_export(bench: Bench) -> None:
    """shardflow writes the rank files, and verl's merger reading them is a check of that. It always writes bf16."""
    source = bench.folder / "verl"
    measure(shardflow("reshape", _shards(bench), source, "--format", "verl", "--format-setting", "device=cpu"))
    merge: Command = [sys.executable, "-m", "verl.model_merger", "merge", "--backend", "fsdp", "--local_dir", source]
    _race(bench, source, ("--dtype", "bf16"), "verl.model_merger", lambda out: [*merge, "--target_dir", out])


def shards_export(bench: Bench) -> None:
    source = _shards(bench)
    _race(
        bench,
        source,
        (),
        "consolidate_safetensors_files",
        lambda out: [sys.executable, "-c", _CONSOLIDATE, source, out],
    )
