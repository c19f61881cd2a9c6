"""Makes one model of a job's sources, for an export to write and for `verify` to compare with."""

from shardflow.conversion.joining import Combined, Joined
from shardflow.options.formats import Export, Reshape


def combined(joined: Joined, target: Export | Reshape) -> Combined:
    return Combined(joined.models[0])
