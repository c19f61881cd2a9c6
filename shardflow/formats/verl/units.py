"""FSDP1's units. A unit is a wrapped module, whose parameters are joined in one flat tensor and cut evenly."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from shardflow.checkpoint.boxes import ceil_div

_WRAPPED = "_fsdp_wrapped_module"
_WRAPPERS = (_WRAPPED, "_checkpoint_wrapped_module")
_BLOCK = re.compile(r".*?\.[0-9]+(?=\.)")
#: With `use_orig_params`, each parameter starts at a multiple of 16 bytes in the type that the job computes in.
ALIGNMENTS = {"bf16": 8, "fp16": 8, "fp32": 4}


def recorded_modules(metadata: Mapping[str, Any]) -> list[str]:
    """Return the wrapped modules in the model's order. A state dict's `_metadata` has a key for each wrapper."""
    paths = (key.split(".") for key in metadata)
    return [".".join(part for part in path if part not in _WRAPPERS) for path in paths if path[-1] == _WRAPPED]


def as_metadata(modules: Iterable[str]) -> dict[str, Any]:
    return {f"{module}.{_WRAPPED}".lstrip("."): {"version": 1} for module in modules}


def default_modules(names: Iterable[str]) -> list[str]:
    """Return the modules that verl wraps by default: the model, each block, and each of LoRA's matrices."""
    modules = [""]
    for name in names:
        modules += [block[0]] if (block := _BLOCK.match(name)) else []
        modules += [name.removesuffix(".weight")] if ".lora_" in name and name.endswith(".weight") else []
    return list(dict.fromkeys(modules))


def units_of(names: Iterable[str], modules: Sequence[str]) -> list[tuple[str, ...]]:
    """Give each parameter to the innermost wrapped module around it. A module with none has no flat tensor."""
    units: dict[str, list[str]] = {module: [] for module in ("", *modules)}
    for name in names:
        module = name.rpartition(".")[0]
        while module not in units:
            module = module.rpartition(".")[0]
        units[module].append(name)
    return [tuple(unit) for unit in units.values() if unit]


def spans_held(units: Iterable[Mapping[str, int]], alignment: int, shards: int, shard: int) -> dict[str, range]:
    """Return the elements of each parameter that a shard holds under `use_orig_params`. A unit maps names to sizes."""
    spans = {}
    for unit in units:
        starts, end = {}, 0
        for name, size in unit.items():
            starts[name] = ceil_div(end, alignment) * alignment
            end = starts[name] + size
        width = ceil_div(end, shards)
        for name, start in starts.items():
            spans[name] = range(max(shard * width - start, 0), min((shard + 1) * width - start, unit[name]))
    return spans
