"""Makes one model of a job's sources, for an export to write and for `verify` to compare with."""

from dataclasses import dataclass, field

from shardflow.checkpoint.model import Checkpoint
from shardflow.conversion.joining import Joined
from shardflow.options.formats import Export, Reshape


@dataclass
class Combined:
    """`model` is read through `Joined.root`, and is exported as any checkpoint is."""

    model: Checkpoint
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def combined(joined: Joined, target: Export | Reshape) -> Combined:
    return Combined(joined.models[0])
