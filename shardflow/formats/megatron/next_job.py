"""The parallel sizes of the job that will load a written checkpoint, and the flags that it needs."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from shardflow.checkpoint.model import Checkpoint
from shardflow.errors import UsageError
from shardflow.formats.megatron.architecture import expert_tp, size_of
from shardflow.formats.megatron.flags import as_flags
from shardflow.formats.megatron.keys import Shape, count_experts, count_layers, is_gated, parse_key
from shardflow.formats.megatron.settings import Settings
from shardflow.options.formats import Reshape

#: The settings that cut a pipeline in another way than evenly, with their values when it is cut evenly.
_EVEN_PIPELINE = {
    "pipeline_model_parallel_layout": None,
    "decoder_first_pipeline_num_layers": None,
    "decoder_last_pipeline_num_layers": None,
    "account_for_embedding_in_pipeline_split": False,
    "account_for_loss_in_pipeline_split": False,
    "virtual_pipeline_model_parallel_size": None,
    "num_layers_per_virtual_pipeline_stage": None,
    "num_virtual_stages_per_pipeline_rank": None,
}


@dataclass(frozen=True)
class NextJob:
    tp: int
    pp: int
    dp: int
    ep: int
    etp: int
    has_experts: bool
    #: The values of the keys in `_EVEN_PIPELINE`.
    pipeline: dict[str, Any]

    @property
    def has_expert_optimizer(self) -> bool:
        return self.has_experts and (self.ep > 1 or self.etp != self.tp)

    @property
    def sizes(self) -> dict[str, int]:
        """Under Megatron's names."""
        sizes = {"tensor_model_parallel_size": self.tp, "pipeline_model_parallel_size": self.pp}
        return sizes | {"expert_model_parallel_size": self.ep, "expert_tensor_parallel_size": self.etp}

    @property
    def flags(self) -> list[str]:
        sizes = {name: size for name, size in self.sizes.items() if self.has_experts or "expert" not in name}
        pipeline = {name: value for name, value in self.pipeline.items() if not name.startswith("virtual")}
        return as_flags(sizes | pipeline | {"sequence_parallel": self.has_experts and self.tp > 1})


def next_job(source: Checkpoint, shapes: Mapping[str, Shape], target: Reshape, settings: Settings) -> NextJob:
    """Sizes that are not given stay as in a Megatron source. Those that the model cannot be split into are refused."""
    was = source.architecture if source.format == "megatron" else {}
    tp, pp = (
        target.tp or size_of(was, "tensor"),
        target.pp or len(target.stage_starts or ()) or size_of(was, "pipeline"),
    )
    ep, experts = target.ep or size_of(was, "expert"), count_experts(shapes)
    if settings.etp is not None and settings.etp < 1:
        raise UsageError(f"The setting etp must be at least 1, not {settings.etp}.")
    etp = settings.etp or (expert_tp(was) if experts and expert_tp(was) != size_of(was, "tensor") else tp)
    if ep > 1 and (not experts or experts % ep):
        raise UsageError(f"--ep {ep} does not divide the model's {experts} experts. Choose a size that does.")
    # The ranks of one stage share out the experts, so there must be a whole number of copies of them.
    least = etp * ep // math.gcd(etp * ep, tp * int(was.get("context_parallel_size") or 1)) if experts else 1
    if target.dp and target.dp % least:
        raise UsageError(f"With TP {tp}, EP {ep} and an expert TP of {etp}, --dp must be a multiple of {least}.")
    _check_tensor_parallel(source.architecture, shapes, tp, etp)
    for name, old, new in (("mlp", expert_tp(was), etp), ("shared_expert", size_of(was, "tensor"), tp)):
        if was.get(setting := f"moe_{name}_glu_interleave_size") and new != old:
            raise UsageError(f"With {setting}, the order of the experts' rows depends on their TP. Keep it at {old}.")
    pipeline = _pipeline(was, shapes, pp, target.stage_starts)
    return NextJob(tp, pp, target.dp or math.lcm(source.topology.dp, least), ep, etp, bool(experts), pipeline)


def _check_tensor_parallel(architecture: Mapping[str, Any], shapes: Mapping[str, Shape], tp: int, etp: int) -> None:
    heads, groups = architecture.get("num_attention_heads"), architecture.get("num_query_groups")
    if heads and heads % tp:
        raise UsageError(f"--tp {tp} does not divide the model's {heads} attention heads. Choose a size that does.")
    if groups and groups % tp and tp % groups:
        raise UsageError(f"--tp {tp} is neither a divisor nor a multiple of the model's {groups} query groups.")
    for key, shape in shapes.items():
        parsed = parse_key(key)
        if parsed.split_axis is not None and not parsed.is_vocabulary and not parsed.is_down_projection:
            ways, size = etp if parsed.is_expert else tp, shape[parsed.stacked_axes + parsed.split_axis]
            if size % (ways * (1 + is_gated(key, shapes))):
                raise UsageError(f"{key} has the shape {list(shape)}, and cannot be split {ways} ways. Change --tp.")


def _pipeline(was: Mapping[str, Any], shapes: Mapping[str, Shape], pp: int, starts: Shape | None) -> dict[str, Any]:
    layers = count_layers(shapes)
    if starts:
        counts = [stop - start for start, stop in itertools.pairwise((*starts, layers))]
        if len(counts) != pp or starts[0] or min(counts) < 0:
            raise UsageError(f"--stage-starts must give the first layer of each of {pp} stages, from 0 to {layers}.")
        predicting = len({parse_key(key).layer for key in shapes if parse_key(key).block == "mtp"})
        stages = "|".join(f"t*{count}" if count else "" for count in counts)
        return _EVEN_PIPELINE | {"pipeline_model_parallel_layout": f"E{stages}{'m' * predicting}L"}
    if was and pp == size_of(was, "pipeline"):
        return {name: was.get(name, even) for name, even in _EVEN_PIPELINE.items()}
    if layers % pp:
        example = ",".join(str(stage * layers // pp) for stage in range(pp))
        uneven = f", or give uneven stages, as in --stage-starts {example}" if pp < layers else ""
        raise UsageError(f"--pp {pp} does not divide the model's {layers} layers. Choose a size that does{uneven}.")
    return dict(_EVEN_PIPELINE)
