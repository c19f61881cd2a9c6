"""The formats that are known: the built-in ones, and those that installed packages offer as entry points."""

import functools
import importlib.metadata
import logging

from shardflow.checkpoint.file_names import FileRoles
from shardflow.formats.dcp.format import Dcp
from shardflow.formats.deepspeed.format import DeepSpeed, Universal
from shardflow.formats.hub.format import Safetensors, Torch
from shardflow.formats.megatron.format import Megatron
from shardflow.formats.protocol import Format, Shape, WritableFormat
from shardflow.formats.safetensors_shards.format import SafetensorsShards
from shardflow.formats.side_files import RandomStateNames
from shardflow.formats.torchtitan.format import Torchtitan
from shardflow.formats.verl.format import Verl

ENTRY_POINT_GROUP = "shardflow.formats"


def _plug_ins(taken: set[str]) -> list[Format]:
    """One that fails is left out with a warning, so that a broken package does not stop jobs in other formats."""
    found = []
    for point in sorted(importlib.metadata.entry_points(group=ENTRY_POINT_GROUP), key=lambda point: point.name):
        try:
            format: Format = point.load()()
            if format.name in taken:
                raise ValueError(f"another format is already called {format.name!r}")
            _ = format.sign, format.file_names.pointers
        except Exception as error:  # Another package's code can raise anything.
            reason = f"{type(error).__name__}: {error}"
            logging.getLogger("shardflow").warning(f"The format plug-in {point.value} is not used ({reason}).")
        else:
            taken.add(format.name)
            found.append(format)
    return found


@functools.cache
def formats() -> dict[str, Format]:
    """By name, in the order in which they are tried on a folder. Each comes before those that it outranks."""
    built_in: list[Format] = [
        Universal(),
        DeepSpeed(),
        Dcp(),
        Megatron(),
        Verl(),
        SafetensorsShards(),
        Safetensors(),
        Torch(),
        Torchtitan(),
    ]
    ordered: list[Format] = []
    for format in (*built_in, *_plug_ins({format.name for format in built_in})):
        outranked = (index for index, other in enumerate(ordered) if other.name in format.outranks)
        ordered.insert(next(outranked, len(ordered)), format)
    return {format.name: format for format in ordered}


def writable(verb: str) -> dict[str, WritableFormat]:
    """The formats that `export` or `reshape` can write, by name."""
    able = (format for format in formats().values() if isinstance(format, WritableFormat) and format.verb == verb)
    return {format.name: format for format in sorted(able, key=lambda format: format.name)}


@functools.cache
def file_roles() -> FileRoles:
    """Formats of loose files come last, because they claim almost any `.pt` or `.bin`."""
    known = formats().values()
    own, loose = ([f.file_names for f in known if (f.shape is Shape.FILES) == last] for last in (False, True))
    return FileRoles([*own, RandomStateNames(), *loose])
