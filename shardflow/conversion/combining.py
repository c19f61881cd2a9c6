"""Makes one model of a job's sources, for an export to write and for `verify` to compare with."""

from shardflow.conversion.joining import Combined, Joined
from shardflow.options.averaging import Average
from shardflow.options.formats import Export, Reshape


def combined(joined: Joined, target: Export | Reshape) -> Combined:
    if isinstance(target, Export) and target.merge_lora:
        from shardflow.conversion.lora.merging import merged  # Other exports start sooner without it.

        return merged(joined, target)
    if isinstance(target, Average):
        from shardflow.conversion.averaging import averaged

        export = averaged(joined, target)
        return Combined(export.model, export=export)
    return Combined(joined.models[0])
