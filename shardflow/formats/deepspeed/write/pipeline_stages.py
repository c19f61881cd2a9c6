"""Chooses a pipeline's stage boundaries as the resuming job will."""

import dataclasses
import re
from collections import Counter
from collections.abc import Callable, Mapping

from shardflow.checkpoint.model import ParameterGroup
from shardflow.checkpoint.pipeline import Pipeline, balanced_starts, layer_prefix, uniform_starts
from shardflow.errors import CheckpointError, UsageError
from shardflow.formats.deepspeed.checkpoint import DeepSpeedCheckpoint
from shardflow.formats.deepspeed.rules.architecture import saved_args
from shardflow.formats.deepspeed.write.target import ReshapeOptions, Target
from shardflow.text import counted, some

_BLOCK_KEY = re.compile(r"attention|attn|mixer")
#: A checkpoint has no class names, so `type:` patterns are tried on those that the frameworks use.
_BLOCK_CLASSES = ("ParallelTransformerLayerPipe", "TransformerBlock", "DecoderLayer")
_EMBEDDING_CLASSES = ("EmbeddingPipe",)
_NEOX_METHOD = "type:transformer|mlp"


def stage_groups(groups: list[ParameterGroup], pipeline: Pipeline, stage: int) -> list[ParameterGroup]:
    """A stage's part of each group, in the order of `module.parameters()`. DeepSpeed drops empty groups."""
    place: dict[str | None, int] = {prefix: index for index, prefix in enumerate(pipeline.prefixes(stage))}
    parts = []
    for group in groups:
        names = [name for name in group.names if layer_prefix(name) in place and pipeline.is_on(name, stage)]
        if names:
            parts.append(ParameterGroup(sorted(names, key=lambda name: place[layer_prefix(name)]), group.settings))
    return parts


def choose_stages(
    source: DeepSpeedCheckpoint, options: ReshapeOptions, target: Target, numels: Mapping[str, int]
) -> Pipeline | None:
    """Choose the target's pipeline stages, or return None for a model that is no pipeline.

    `numels` are the sizes of the trained parameters on the target's first rank, were it to hold every layer.
    """
    old, given, method = source.pipeline, options.stage_starts, options.partition_method
    if given and options.pp not in (None, len(given)):
        raise UsageError(
            f"--pp is {options.pp}, but --stage-starts begins {counted(len(given), 'stage')}. "
            "List the first layer of each stage, starting with 0."
        )
    pp = len(given) if given else options.pp or source.topology.pp
    if target.stage > 1 and (pp > 1 or (old and target.stage != source.native.stage)):
        raise CheckpointError(
            f"DeepSpeed cannot run a pipeline under ZeRO stage {target.stage}. Use --zero-stage 1"
            + "." * bool(old)
            + f", though {source.url} is no PipelineModule's, and has no layers to put in stages." * (not old)
        )
    if old is None:
        if pp > 1:
            raise CheckpointError(
                f"{source.url} was not saved by a PipelineModule, so it has no list of layers to cut into stages. "
                "Only --pp 1 works."
            )
        return None
    new = old
    if given or method or pp != len(old.starts):
        patterns = source.native.rules.first_use_only
        only_first = {name for name in numels if any(re.fullmatch(pattern, name) for pattern in patterns)}
        only_first = {name for name in only_first if layer_prefix(name) in old.tied} | old.first_use_only
        new = dataclasses.replace(old, count=_layer_count(source, old), first_use_only=only_first)
        new.starts = _checked(given, new) if given else _by_method(source, new, pp, method, numels, target)
        if _contents(new) == _contents(old):
            new.first_use_only = old.first_use_only
        else:
            _check_change(source, old, new)
            if not target.bf16_optimizer and len({len(stage_groups(source.groups, new, s)) for s in range(pp)}) > 1:
                target.warnings.append(
                    "Some stages have no parameter of some groups. ZeRO-1 reduces each group's norm over all stages, "
                    "so such a job hangs at its first step unless it uses BF16_Optimizer."
                )
    ends = [*new.starts[1:], new.count]
    spans = ", ".join(
        f"{start}-{end - 1}" if end - start > 1 else str(start) for start, end in zip(new.starts, ends, strict=True)
    )
    how = (
        "as given"
        if given
        else "as in the source"
        if new is old
        else f"by {method}"
        if method
        else "blocks shared evenly"
    )
    target.notes.append(f"Stage starts: {','.join(map(str, new.starts))} ({how}). The stages hold layers {spans}.")
    return new


def _contents(pipeline: Pipeline) -> list[list[str]]:
    return [pipeline.prefixes(stage) for stage in range(len(pipeline.starts))]


def is_unchanged(old: Pipeline | None, new: Pipeline | None) -> bool:
    return old is None or new is None or _contents(old) == _contents(new)


def _layer_count(source: DeepSpeedCheckpoint, pipeline: Pipeline) -> int:
    if source.native.rules.layers is None:
        framework, args = saved_args(source.native.model_state)
        # In 16 bits, Megatron-DeepSpeed ends with a function that casts the logits.
        return pipeline.count + (framework == "megatron" and bool(args.get("fp16") or args.get("bf16")))
    if source.native.rules.layers < pipeline.count:
        raise UsageError(
            f"--rules gives {source.native.rules.layers} layers, but {source.url} has {pipeline.count} or more."
        )
    return source.native.rules.layers


def _checked(starts: tuple[int, ...], pipeline: Pipeline) -> list[int]:
    if starts[0] != 0 or list(starts) != sorted(set(starts)):
        raise UsageError(f"--stage-starts must begin with 0 and rise, as 0,4,8 does, not {some(starts, 64)}.")
    if starts[-1] >= pipeline.count:
        raise CheckpointError(
            f"--stage-starts begins a stage at layer {starts[-1]}, but the layers are 0 to {pipeline.count - 1}."
        )
    return list(starts)


def block_indices(pipeline: Pipeline) -> list[int]:
    """The layers with attention, or failing that those of the most frequent kind."""
    own = {index: layer for index, layer in pipeline.layers.items() if layer.prefix not in pipeline.tied}
    keys = {index: tuple(layer.contents[0]) for index, layer in own.items() if layer.contents[0]}
    blocks = [index for index, names in keys.items() if any(map(_BLOCK_KEY.search, names))]
    usual = Counter(keys.values()).most_common(1)
    return sorted(blocks or (index for index, names in keys.items() if usual[0][1] == 1 or names == usual[0][0]))


def _by_method(
    source: DeepSpeedCheckpoint,
    pipeline: Pipeline,
    pp: int,
    method: str | None,
    numels: Mapping[str, int],
    target: Target,
) -> list[int]:
    blocks = block_indices(pipeline)
    weigh = _weights(source, pipeline, method, blocks, numels)
    if pp > (pipeline.count if method else max(len(blocks), 1)):
        raise CheckpointError(
            f"--pp {pp} asks for more stages than layers: {source.url} has {counted(len(blocks), 'transformer block')}"
            f" among {pipeline.count} layers.\nSizes that work: 1 to {max(len(blocks), 1)}. "
            "To give the embedding or the head a stage of its own, use --stage-starts."
        )

    def cut(count: int, weigh: Callable[[int], int] | None) -> Pipeline:
        starts = balanced_starts(list(map(weigh, range(count))), pp) if weigh else uniform_starts(count, pp)
        return dataclasses.replace(pipeline, starts=starts)

    chosen = cut(pipeline.count, weigh)
    if source.native.rules.layers is None and not is_unchanged(chosen, cut(pipeline.count + 1, weigh)):
        target.warnings.append(
            f"These boundaries are for {pipeline.count} layers. Functions at the end of a pipeline leave no trace; "
            "if the job has any, give its count in a --rules file (pipeline: {layers: N}), or use --stage-starts."
        )
    if method is None and source.native.rules.framework == "neox":
        usual = cut(pipeline.count, _weights(source, pipeline, _NEOX_METHOD, blocks, numels))
        if not is_unchanged(chosen, usual):
            target.warnings.append(
                f"GPT-NeoX's own default would start the stages at {','.join(map(str, usual.starts))}. "
                f"If the job does not set pipe_partition_method, pass --partition-method '{_NEOX_METHOD}'."
            )
    return chosen.starts


def _weights(
    source: DeepSpeedCheckpoint, pipeline: Pipeline, method: str | None, blocks: list[int], numels: Mapping[str, int]
) -> Callable[[int], int] | None:
    """What the method counts for the layer at an index. None cuts the list evenly."""
    prefixes = {index: layer.prefix for index, layer in pipeline.layers.items()}
    prefixes |= {index: prefix for prefix, uses in pipeline.tied.items() for index in uses}
    if method is None:
        return lambda index: index in blocks
    if method.lower() == "uniform":
        return None
    if method.lower() == "parameters":
        sizes: Counter[str | None] = Counter()
        for name, numel in numels.items():
            sizes[layer_prefix(name)] += numel
        return lambda index: sizes[prefixes.get(index)]
    if not re.fullmatch("type(:.+)?", method, re.IGNORECASE):
        raise UsageError(f"--partition-method must be uniform, parameters or type:PATTERN, not {method!r}.")
    classes: dict[int, tuple[str | None, ...]] = {
        index: _EMBEDDING_CLASSES
        for index, prefix in prefixes.items()
        if any("embed" in key for key in pipeline.modules[prefix][0]) or "embed" in prefix
    }
    if blocks:
        around = {blocks[0] - 1: source.native.rules.before_blocks, blocks[-1] + 1: source.native.rules.after_blocks}
        classes |= {index: (name,) for index, name in around.items() if index not in prefixes}
    classes |= dict.fromkeys(blocks, _BLOCK_CLASSES)
    try:
        pattern = re.compile(method.partition(":")[2] or "DecoderLayer", re.IGNORECASE)
    except re.error as error:
        raise UsageError(f"--partition-method: {method!r} holds no regular expression: {error}.") from None
    matched = {index for index, names in classes.items() if any(name and pattern.search(name) for name in names)}
    if not matched:
        raise UsageError(
            f"--partition-method: a checkpoint does not record its layers' classes, and {pattern.pattern!r} matches "
            f"none of {some([*_BLOCK_CLASSES, *_EMBEDDING_CLASSES])}.\nLeave it out to count the transformer blocks, "
            "or give the boundaries that the job prints with --stage-starts."
        )
    return lambda index: index in matched


def _check_change(source: DeepSpeedCheckpoint, old: Pipeline, new: Pipeline) -> None:
    if old.unplaced:
        key = old.unplaced[0].split(".")[1]
        raise CheckpointError(
            f"{source.url} does not show at which layer a stage uses {old.unplaced[0][:-1]}.\n"
            f"List every use of it in a --rules file: pipeline: {{tied: {{{key}: [INDEX, ...]}}}}"
        )
    for stage, rank in enumerate(source.native.ranks[:: source.topology.tp]):
        if [group.names for group in stage_groups(source.groups, old, stage)] != [g.names for g in rank.groups]:
            raise CheckpointError(
                f"Stage {stage} of {source.url} does not hold its parameters in the order of its layers, "
                "so their order in other stages cannot be known. Keep the stage boundaries."
            )
    if source.groups and (empty := [s for s in range(len(new.starts)) if not stage_groups(source.groups, new, s)]):
        trained = {layer_prefix(name) for group in source.groups for name in group.names}
        indices = {index for index, layer in new.layers.items() if layer.prefix in trained}
        indices |= {index for prefix, uses in new.tied.items() if prefix in trained for index in uses}
        raise CheckpointError(
            f"With stage starts {','.join(map(str, new.starts))}, stage {some(empty)} has nothing to train, which "
            f"DeepSpeed cannot run.\nThe layers with trained parameters are {some(sorted(indices), 200)}. "
            f"Sizes that work: 1 to {len(indices)}, with --stage-starts that give each stage one of them."
        )
