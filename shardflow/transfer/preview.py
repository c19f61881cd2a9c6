"""A dry run's answer: the files, what each reads, and what the job will cost in requests, bytes and time."""

import logging

from shardflow.checkpoint.layout import Layout, TargetFile
from shardflow.errors import DestinationError
from shardflow.transfer.partitioned import Partitioned
from shardflow.transfer.planning.batching import files_of
from shardflow.transfer.planning.windows import ReadCost, Room, spread
from shardflow.transfer.result import Result, ResultFile
from shardflow.transfer.timing import with_time

logger = logging.getLogger("shardflow")

#: Counting more would take longer than a few seconds, so the rest is estimated.
_MOST_PIECES = 1_000_000
#: A sample of this many pieces and units is enough, if it shows that the job has more than that.
_SAMPLED_PIECES, _SAMPLED_UNITS = 100_000, 16
_LEAST_UNITS = 4


def preview(partitioned: Partitioned) -> Result:
    job, plan, output = partitioned.job, partitioned.plan, partitioned.output
    if not job.overwrite and not partitioned.finished() and not partitioned.was_publishing():
        try:
            partitioned.refuse_other_content()
        except DestinationError as refusal:
            output.warnings.append(f"A real run would stop: {refusal}")
            logger.warning(output.warnings[-1])
    cost, room = ReadCost(plan.layout, partitioned.root), Room.of(job.memory, plan.lanes)
    for counted, unit in enumerate(spread(len(plan.units))):
        is_sampled = cost.pieces > _SAMPLED_PIECES and counted >= _SAMPLED_UNITS
        is_vast = cost.pieces * plan.size > _MOST_PIECES * cost.output
        if (is_sampled and is_vast) or (cost.pieces > _MOST_PIECES and counted >= _LEAST_UNITS):
            break
        cost.add(plan.units[unit], room)
    estimated = cost.output < plan.size
    scale = plan.size / cost.output if estimated else 1
    files = [
        ResultFile(file.path, file.size, reads=None if estimated else _sources_of(plan.layout, file))
        for file in plan.layout.files
    ]
    result = partitioned.result(
        "planned",
        files,
        read_requests=round(cost.requests * scale),
        read_bytes=round(cost.size * scale),
        write_requests=sum(map(len, plan.units)),
        estimated=estimated,
    )
    return with_time(result, job.bandwidth, result.read_bytes or 0, result.size)


def _sources_of(layout: Layout, file: TargetFile) -> tuple[str, ...]:
    indices = {
        index
        for wanted in layout.slices_in(file, 0, file.size)
        for index in files_of(layout.sources, layout.tensors[wanted.tensor], wanted.start, wanted.stop)
    }
    return tuple(layout.sources.files[index].path for index in sorted(indices))
