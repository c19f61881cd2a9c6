"""The jobs, their targets, and the comparison of the slice's values."""

import io
import math
import pickle
import shutil
import sys
from pathlib import Path

import torch
from safetensors import safe_open
from torch.distributed.checkpoint.metadata import MetadataIndex

from benchmarks.deepseek.hub_files import BLOCK, save_hub
from benchmarks.deepseek.megatron_files import save_megatron
from benchmarks.deepseek.model import Model
from benchmarks.measure import measure
from benchmarks.rounds import Bench, shardflow
from benchmarks.scale import dry_run

_STAGES = 16
_TO_MEGATRON = "--format", "megatron", "--dtype", "bf16"
_TO_HUB = "--hf", "deepseek_v3"
#: On the disk: the source, the result in Megatron's format, and the way back.
_BYTES_WITHOUT_EXPERTS, _BYTES_PER_EXPERT = 16e9, 180e6


def deepseek_plans(bench: Bench) -> None:
    """The first stage has the three dense layers, the last has two layers, and the others have four each."""
    starts = [0, *range(3, 4 * max(round(_STAGES * bench.fraction), 2) - 1, 4)]
    model = Model(layers=starts[-1] + 2)
    hub = save_hub(bench.scratch / "hub", model, sparse=True)
    megatron = save_megatron(bench.scratch / "megatron", model, starts)
    count = sum(len(one.parts) * math.prod(one.shape) for one in model.parameters())
    print(f"\nDry runs for DeepSeek-V3: {model.layers} layers, {count / 1e9:.0f} billion parameters")
    same, halved = (("--stage-starts", ",".join(map(str, layers))) for layers in (starts, starts[::2]))
    # The title, the bytes that are written for each parameter, and the command.
    jobs = (
        ("FP8 to Megatron", 2, "reshape", hub, *_TO_MEGATRON, "--ep", "64", *same),
        (f"PP {len(starts)} × EP 64 to TP 2 × EP 32", 14, "reshape", megatron, "--tp", "2", "--ep", "32", *halved),
        ("Megatron to the hub", 2, "export", megatron, *_TO_HUB),
    )
    for title, width, *command in jobs:
        used, plan = dry_run(title, *command)
        if not 1 <= plan["size"] / (width * count) < 1.001:
            sys.exit(f"The plan has {plan['size']:,} bytes for {count:,} parameters.")
        met = used.wall_s <= 120 and used.peak_mib <= 2048
        bench.target(f"{title} in 2 minutes and 2 GiB", met, f"{used.wall_s:.0f} s, {used.peak_mib:.0f} MiB")


def deepseek_slice(bench: Bench) -> None:
    """One dense layer, and one with as many experts as the disk holds."""
    room = (shutil.disk_usage(bench.scratch).free - _BYTES_WITHOUT_EXPERTS) / _BYTES_PER_EXPERT
    experts = 2 ** int(math.log2(max(min(Model().experts * bench.fraction, room), 2)))
    model = Model(2, 1, experts, math.ceil(Model().vocabulary * bench.fraction / BLOCK) * BLOCK)
    hub = save_hub(bench.scratch / "hub", model, sparse=False)
    megatron, back = bench.scratch / "megatron", bench.scratch / "back"
    print(f"\nA slice of DeepSeek-V3 with {experts} experts")
    for title, result, command in (
        ("FP8 to Megatron", megatron, shardflow("reshape", hub, megatron, *_TO_MEGATRON, "--ep", "2")),
        ("Megatron to FP8", back, shardflow("export", megatron, back, *_TO_HUB, "--quantize", "fp8")),
    ):
        used, size = measure(command), sum(path.stat().st_size for path in result.rglob("*") if path.is_file())
        print(f"  {title:44}{used}  {size / 1e9:.1f} GB", flush=True)
        bench.target(f"{title} in 1 GiB", used.peak_mib <= 1024, f"{used.peak_mib:.0f} MiB")
    source, result = _mapped(hub), _mapped(back)
    _require_values(megatron / "release", model, source)
    if result.keys() != source.keys() or not all(_same(result[name], source[name]) for name in source):
        sys.exit("The way back does not give the source's codes and scales.")


def _mapped(root: Path) -> dict[str, torch.Tensor]:
    tensors = {}
    for path in root.glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            tensors |= {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    return tensors


def _same(left: torch.Tensor, right: torch.Tensor) -> bool:
    alike = (left.dtype, left.shape) == (right.dtype, right.shape)
    return alike and torch.equal(left.view(torch.uint8), right.view(torch.uint8))


def _dequantized(source: dict[str, torch.Tensor], name: str) -> torch.Tensor:
    if f"{name}_scale_inv" not in source:
        return source[name]
    values = source[name].bfloat16()
    for rows, scales in zip(values.split(BLOCK), source[f"{name}_scale_inv"].bfloat16(), strict=True):
        rows *= scales.repeat_interleave(BLOCK)
    return values


def _require_values(folder: Path, model: Model, source: dict[str, torch.Tensor]) -> None:
    """Load each chunk with torch. A rank loads whole chunks, so none may hold several experts."""
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    for one in model.parameters():
        wanted, loaded = torch.cat([_dequantized(source, name) for name in one.parts]), 0
        for chunk in metadata.state_dict_metadata[one.key].chunks:
            if one.expert in (None, chunk.offsets[0]):
                place = metadata.storage_data[MetadataIndex(one.key, chunk.offsets)]
                with (folder / place.relative_path).open("rb") as file:
                    file.seek(place.offset)
                    found = torch.load(io.BytesIO(file.read(place.length))).squeeze(() if one.expert is None else 0)
                first = chunk.offsets[one.expert is not None]
                loaded += found.numel() * _same(found, wanted[first : first + len(found)])
        if loaded != wanted.numel():
            sys.exit(f"{one.key} does not hold the values of {one.parts[0]}.")
