"""The options that formats receive: `Reading`, `Export` and `Reshape`, and the groups that these are made of.

They hold no secret, and go into the manifest. A new one must default to an empty value, or else sweeps stop
recognizing the results that earlier releases wrote.
"""

from collections.abc import Sequence
from typing import Any

from shardflow.options import checks
from shardflow.options.arguments import Keywords, OptionalAddress, Pairs, Size, Texts
from shardflow.options.checks import location, optional, positive, several
from shardflow.options.errors import refusal
from shardflow.options.fields import Checked, declaration, group, option

READING = "Reading the source"


def _ties(values: Sequence[str]) -> tuple[tuple[str, str], ...]:
    return tuple((alias.strip(), name.strip()) for alias, name in checks.pairs(values, "ALIAS=NAME"))


def _renames(values: Sequence[str]) -> tuple[tuple[str, str], ...]:
    return tuple((checks.pattern(old), new) for old, new in checks.pairs(values, "PATTERN=REPLACEMENT"))


def _zero_stage(stage: int) -> int:
    if type(stage) is not int or stage not in (1, 2, 3):
        raise refusal("{this} must be 1, 2 or 3, not {value!r}.", value=stage)
    return stage


def _format_settings() -> Any:
    return option(
        default=None, help="A setting that only the written format has.", check=checks.json_object, metavar="KEY=VALUE"
    )


def _hf(help: str) -> Any:
    return option(default=None, help=help, check=optional(location), metavar="auto|FAMILY|FILE", names="file or preset")


def _model_config() -> Any:
    help = "The model's config.json, if the checkpoint lacks one."
    return option(default=None, help=help, check=optional(location), metavar="FILE", names="file")


def _drop_expert_bias() -> Any:
    return option(default=False, help="Leave out a trained expert bias that transformers' model lacks.")


@group
class ReadingShapes:
    """What it takes to find a checkpoint and learn the shapes of its tensors."""

    tag: str | None = option(
        default=None,
        help="Which of a run's checkpoints to read. `latest` picks the newest whole one.",
        check=optional(checks.folder_name),
        metavar="TAG",
        panel=READING,
    )
    param_groups: OptionalAddress = option(
        default=None,
        help="Names or settings of the optimizer's groups, as JSON.",
        check=optional(location),
        metavar="FILE",
        panel=READING,
        names="file",
    )
    per_rank_state: Texts = option(
        default=(),
        help="A key of DeepSpeed's client state that may differ between ranks.",
        check=several,
        metavar="KEY",
        panel=READING,
    )
    rules: OptionalAddress = option(
        default=None,
        help="How tensors are split among tensor-parallel ranks.",
        check=optional(location),
        metavar="PRESET|FILE",
        panel=READING,
        names="file or preset",
    )
    #: In both prefixes, "" is the top level.
    source_model_prefix: str | None = option(
        default=None, help="The key under which DCP or a torch file holds the model.", metavar="KEY", panel=READING
    )


@group
class ReadingValues(ReadingShapes):
    """What it takes to read the values of a checkpoint's tensors."""

    source_optimizer_prefix: str | None = option(
        default=None, help="The key under which DCP or a torch file holds the optimizer.", metavar="KEY", panel=READING
    )
    #: None refuses replicas that differ.
    tp_replicas: str | None = option(
        default=None,
        help="What to use if tensor-parallel ranks' copies of a tensor differ.",
        check=optional(checks.one_of(("first", "mean"))),
        metavar="first|mean",
        panel=READING,
    )
    vocab_size: int | None = option(
        default=None,
        help="The vocabulary's size without padding.",
        check=optional(positive),
        metavar="N",
        panel=READING,
    )
    tie: Pairs = option(
        default=(),
        help="Two names of one shared weight, if the source does not say.",
        check=_ties,
        metavar="ALIAS=NAME",
        panel=READING,
    )
    frozen: Texts = option(
        default=(),
        help="Which tensors are frozen weights, if the source does not say.",
        check=several,
        metavar="GLOB",
        panel=READING,
    )
    buffers: Texts = option(
        default=(),
        help="Which tensors are buffers, if the source does not say.",
        check=several,
        metavar="GLOB",
        panel=READING,
    )


@group
class ReadingWeights(ReadingValues):
    """The same, for verbs that can do without the optimizer."""

    working_weights: bool = option(
        default=False, help="Read the model files' weights, and not the optimizer's fp32 masters.", panel=READING
    )


@declaration
class Reading(ReadingWeights):
    """How to read a checkpoint."""

    #: The job's --model-config, which may say what split rules depend on.
    model_config: str | None = None


@declaration
class Export:
    """Which weights to write, and how."""

    #: Plug-ins add formats, so `conversion/request.py` checks the name.
    format: str = option(
        default="safetensors", help="The file format to write.", check=checks.lowercase, metavar="safetensors|torch"
    )
    dtype: str | None = option(
        default=None,
        help="Cast or dequantize to this type.",
        check=optional(checks.float_type),
        metavar="fp32|bf16|fp16",
    )
    keep_dtype: Texts = option(
        default=(), help="Do not cast or quantize the names that match.", check=checks.patterns, metavar="PATTERN"
    )
    quantize: str | None = option(
        default=None,
        help="Write the projections as block-scaled FP8.",
        check=optional(checks.one_of(("fp8",))),
        metavar="fp8",
    )
    merge_lora: bool = option(
        default=False, help="Write the base model with SRC's LoRA adapter applied. Not for an average."
    )
    base: OptionalAddress = option(
        default=None,
        help="The adapter's base model, if SRC does not hold it.",
        check=optional(location),
        metavar="URL",
    )
    max_shard_size: Size = option(
        default="5GB", help="Start another file at this size.", check=checks.size, metavar="SIZE"
    )
    with_optimizer: bool = option(default=False, help="Add the optimizer's state. Not for an average.")
    trainable_only: bool = option(default=False, help="Leave out frozen weights and buffers.")
    include: Texts = option(
        default=(), help="Keep only the tensors whose names match.", check=checks.patterns, metavar="PATTERN"
    )
    exclude: Texts = option(
        default=(), help="Leave out the tensors whose names match.", check=checks.patterns, metavar="PATTERN"
    )
    rename: Pairs = option(
        default=(), help="Rename tensors, by regular expression.", check=_renames, metavar="PATTERN=REPLACEMENT"
    )
    hf: OptionalAddress = _hf("Write the names and config that this model family has on the hub.")
    model_config: OptionalAddress = _model_config()
    drop_expert_bias: bool = _drop_expert_bias()
    tokenizer: OptionalAddress = option(
        default=None, help="Tokenizer files to bring along.", check=optional(location), metavar="URL", names="file"
    )
    format_settings: Keywords = _format_settings()


@group
class Resuming:
    """The job that will resume from the result. What is None stays as in the source."""

    dp: int | None = option(
        default=None, help="The number of data-parallel ranks that will resume.", check=optional(positive)
    )
    tp: int | None = option(default=None, help="The tensor-parallel size.", check=optional(positive))
    pp: int | None = option(default=None, help="The number of pipeline stages.", check=optional(positive))
    ep: int | None = option(default=None, help="The expert-parallel size.", check=optional(positive))
    zero_stage: int | None = option(
        default=None, help="The ZeRO stage that will resume.", check=optional(_zero_stage), metavar="1|2|3"
    )
    stage_starts: Checked[str | Sequence[int] | None, tuple[int, ...] | None] = option(
        default=None, help="The first layer of each pipeline stage.", check=optional(checks.numbers), metavar="0,4,8"
    )
    partition_method: str | None = option(
        default=None,
        help="How the resuming job divides its layers into stages.",
        check=optional(checks.trimmed),
        metavar="uniform|parameters|type:NAME",
    )
    #: Plug-ins add formats, so `conversion/request.py` checks the name.
    format: str | None = option(
        default=None,
        help="The format to write: deepspeed, universal, dcp, megatron, torchtitan or verl.",
        check=optional(checks.lowercase),
        metavar="NAME",
    )
    ds_config: OptionalAddress = option(
        default=None,
        help="The resuming job's DeepSpeed config.",
        check=optional(location),
        metavar="FILE",
        names="file",
    )

    def check_stage_boundaries(self) -> None:
        if self.stage_starts is not None and self.partition_method is not None:
            raise refusal("{stage_starts} and {partition_method} both choose the stage boundaries. Give one of them.")


@declaration
class Reshape(Resuming):
    """The checkpoint to write."""

    dtype: str | None = option(
        default=None,
        help="Cast or dequantize a model that has no optimizer.",
        check=optional(checks.float_type),
        metavar="fp32|bf16|fp16",
    )
    replicas: int | None = option(
        default=None, help="How many copies of the model verl's ranks hold.", check=optional(positive), metavar="R"
    )
    model_prefix: str | None = option(default=None, help="The key to write the model under in DCP.", metavar="KEY")
    optimizer_prefix: str | None = option(
        default=None, help="The key to write the optimizer under in DCP.", metavar="KEY"
    )
    hf: OptionalAddress = _hf("Write the names that this model family has in transformers.")
    model_config: OptionalAddress = _model_config()
    drop_expert_bias: bool = _drop_expert_bias()
    #: None is `te`, for Transformer Engine.
    layer_spec: str | None = option(
        default=None,
        help="Write Megatron's names for Transformer Engine (the default) or for local layers.",
        check=optional(checks.one_of(("te", "local"))),
        metavar="te|local",
    )
    format_settings: Keywords = _format_settings()
