"""Acts on a profile report: leaves out the hosts that it blames, and evens out the pipeline's stages."""

import itertools
from dataclasses import dataclass, field

from shardflow.checkpoint.pipeline import Pipeline, balanced_starts
from shardflow.errors import PlacementError
from shardflow.formats.deepspeed.write.pipeline_stages import block_indices
from shardflow.options.formats import Reshape
from shardflow.placement.cluster.model import Cluster
from shardflow.profiling.formatting import duration
from shardflow.profiling.model import Cause, Report
from shardflow.text import some


@dataclass
class Advice:
    """What was done about each cause is told in `notes`, and what could not be done in `warnings`."""

    causes: list[Cause] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, report: Report) -> "Advice":
        advice = cls()
        for cause in report.causes:
            if cause.cause != "pipeline_stage" and not cause.blames_hosts:
                advice.notes.append(f"--profile changes nothing for this cause: {cause.title}.")
                continue
            advice.causes.append(cause)
            if cause.evidence.tentative:
                advice.warnings.append(
                    f"--profile: under three steps were traced, so this may be chance: {cause.title}."
                )
        if not report.causes and report.timeline:
            advice.notes.append("--profile: the report names no cause, so it changes nothing.")
        elif not report.causes:
            advice.warnings.append("--profile: an earlier version made the report, with no causes. Profile again.")
        return advice

    def healthy_part(self, cluster: Cluster) -> Cluster:
        excluded: set[str] = set()
        for cause in (cause for cause in self.causes if cause.cause != "pipeline_stage"):
            if not cause.hosts:
                self.warnings.append(f"--profile: the traces name no hosts, so use --exclude-hosts: {cause.title}.")
            for name in cause.hosts:
                if found := cluster.host_called(name):
                    excluded.add(found)
                    self.notes.append(f"--profile: {found} is left out. {cause.title}.")
                else:
                    self.warnings.append(
                        f"--profile blames the host {name!r}, which {cluster.url} does not list. "
                        "If it has another name there, give that to --exclude-hosts."
                    )
        healthy = cluster.without(excluded)
        if excluded and not healthy.devices:
            raise PlacementError(f"--profile blames {some(sorted(excluded))}, and no other host has a free GPU.")
        return healthy

    def stage_starts(self, pipeline: Pipeline | None, asked: Reshape, pp: int) -> tuple[int, ...] | None:
        """The first layer of each of `pp` stages, or None to leave them as they would be."""
        times = next((cause.evidence.stage_ns for cause in self.causes if cause.cause == "pipeline_stage"), None)
        if not times:
            return None
        if (are_given := asked.stage_starts or asked.partition_method) or pp == 1 or asked.format == "universal":
            why = "the stages are given" if are_given else "the new checkpoint has no stages"
            self.notes.append(f"--profile: its stage split is not used, since {why}.")
            return None
        if pipeline is None or len(pipeline.starts) != len(times):
            self.warnings.append(
                f"--profile: its stage split is not used. It is for {len(times)} stages, and the checkpoint has "
                f"{len(pipeline.starts) if pipeline else 'no layer files'}."
            )
            return None
        blocks = block_indices(pipeline)
        costs = block_costs([pipeline.stage_of(index) for index in blocks], times)
        cuts = balanced_starts(costs, pp) if len(blocks) >= pp else []
        heaviest = max((sum(costs[start:end]) for start, end in itertools.pairwise([*cuts, len(costs)])), default=0)
        if not cuts or (pp == len(times) and heaviest >= 0.99 * max(times)):
            self.notes.append("--profile: no other split of whole layers would make the heaviest stage lighter.")
            return None
        starts = (0, *(blocks[cut] for cut in cuts[1:]))
        self.notes.append(
            f"--profile: the stages now start at layers {','.join(map(str, starts))}, which should bring the heaviest "
            f"from {duration(max(times))} a step to {duration(heaviest)}. The job must cut its pipeline there too."
        )
        return starts


def block_costs(stages: list[int], times: list[int]) -> list[int]:
    """Share the stages' times out among the blocks, whose stages are given.

    The first and the last stage also hold the embedding and the head, which cannot move. What such a stage takes beyond
    blocks of the lowest cost is therefore put on its outermost block.
    """
    if not stages:
        return []
    counts = [stages.count(stage) for stage in range(len(times))]
    each = {stage: time // count for stage, (time, count) in enumerate(zip(times, counts, strict=True)) if count}
    costs = [min(each.values()) if stage in (0, len(times) - 1) else each[stage] for stage in stages]
    for stage, end in ((0, 0), (len(times) - 1, -1)):
        costs[end] += times[stage] - counts[stage] * min(each.values())
    return costs
