"""Gives a checkpoint the names that its target needs: those that --hf asks for, or those that the format declares."""

import dataclasses
import json
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from shardflow.checkpoint.layout import LayoutBuilder
from shardflow.checkpoint.model import Checkpoint, ParameterGroup, Role, Tensor
from shardflow.checkpoint.output import Output
from shardflow.checkpoint.topology import Topology
from shardflow.conversion.model_config import CONFIG
from shardflow.families.job_config import is_job_config, transformers_config
from shardflow.families.model_types import differing_names
from shardflow.families.signs import sign_in
from shardflow.formats import registry
from shardflow.formats.options import WriteOptions
from shardflow.formats.protocol import WritableFormat
from shardflow.formats.state_dict.data_loader import loader_ranks
from shardflow.formats.state_dict.fused import fused_names
from shardflow.formats.state_dict.groups import regroup
from shardflow.formats.state_dict.param_groups import GivenGroups
from shardflow.options.errors import flag_for
from shardflow.options.formats import Export, Reshape
from shardflow.settings.files import Document, read_document, read_settings
from shardflow.storage.base import Store
from shardflow.text import some
from shardflow.transfer.reading.filling import read_elements
from shardflow.transforms.operations import CAST, derive
from shardflow.transforms.selection import all_names

if TYPE_CHECKING:
    from shardflow.families.translation import Translation

#: The `format` of a translated checkpoint. No writer takes it for its own, since it has no `native` part.
TRANSLATED = "translated"
_ADAM_SETTINGS = ("lr", "initial_lr", "betas", "eps", "weight_decay", "bias_correction")


def given_config(options: Export | Reshape, storage_options: Mapping[str, Any]) -> Document | None:
    if not options.model_config:
        return None
    document = read_document(options.model_config, "--model-config", storage_options)
    if not isinstance(document.data, dict):
        raise document.error((), "--model-config must map fields to values, as a config.json does.")
    if is_job_config(document.data):
        return Document(document.name, transformers_config(document.data, document.name))
    return document


def naming_of(checkpoint: Checkpoint) -> str | None:
    """The naming that the checkpoint's format declares, or else the one that its names show at a glance."""
    sign = sign_in(all_names(checkpoint))
    return registry.formats()[checkpoint.format].naming or (sign.naming if sign else None)


def translated(
    selected: Checkpoint,
    whole: Checkpoint,
    root: Store,
    naming: str,
    options: Export | Reshape,
    given: Document | None,
    storage_options: Mapping[str, Any],
    settings: Mapping[str, Any] | None = None,
) -> "Translation":
    """`selected` is what filters and renames have left of `whole`. `given` is --model-config, and `settings`
    are the target format's own.
    """
    # pydantic and Jinja take longer to import than a small export takes to run.
    from shardflow.families.translation import Request, translate
    from shardflow.families.values import Values

    def read(tensor: Tensor, start: int, stop: int) -> bytes:
        return read_elements(whole.sources, tensor, start, stop, root)[0].tobytes()

    values = Values(read, options.drop_expert_bias)
    target = {field.name: getattr(options, field.name) for field in dataclasses.fields(options)}
    target |= {key: value for key, value in (settings or {}).items() if value is not None}
    return translate(
        selected, whole, root, Request(options.hf or "auto", naming, given, values, storage_options, target)
    )


def needs_translation(checkpoint: Checkpoint, format: WritableFormat, target: Reshape) -> bool:
    if format.naming:
        needed = naming_of(checkpoint) != format.naming and not format.takes_over(checkpoint, target)
        needed |= any(key in format.naming_settings for key in dict(target.format_settings))
    else:
        needed = bool(target.hf) or (format.name != checkpoint.format and _is_only_for_torchtitan(checkpoint, format))
    given = [flag_for(name) for name in ("hf", "model_config", "drop_expert_bias") if getattr(target, name)]
    if needed and not given and format.naming == "transformers" and naming_of(checkpoint) is None:
        # A training job holds these names already. Only with a config can they be told from the hub's.
        has_config = checkpoint.side_file(CONFIG) or "hf_config" in checkpoint.architecture
        return bool(has_config) and not any(".lora_" in name for name in checkpoint.state_dict())
    if given and format.naming and checkpoint.format != format.name and loader_ranks(checkpoint) is None:
        return True  # It has the names already, and the writer needs the settings that go with them.
    if given and not needed:
        checkpoint.warnings.append(f"{checkpoint.url} keeps its names, so nothing is translated by {some(given)}.")
    return needed


def _is_only_for_torchtitan(checkpoint: Checkpoint, format: WritableFormat) -> bool:
    """No other job fuses only the moments, and DeepSpeed needs an order of parameters that torchtitan lacks."""
    lacks_order = format.name == "deepspeed" and not checkpoint.has_order and loader_ranks(checkpoint) is not None
    return bool(fused_names(checkpoint)) or (lacks_order and naming_of(checkpoint) == "torchtitan")


def lay_out_translated(checkpoint: Checkpoint, format: WritableFormat, options: WriteOptions[Reshape]) -> Output:
    """Lay out a reshape in the format's own naming, or else as the transformers model holds its tensors.

    `options.config` is the source's config.json, if an earlier step has changed it.
    """
    checkpoint.require_masters()
    naming, settings = format.naming or "transformers", dataclasses.asdict(options.settings)
    given = given_config(options.target, options.storage_options)
    given = given or (Document(CONFIG, options.config) if options.config else None)
    source = _weights_alone(checkpoint) if settings.get("weights_only") else checkpoint
    result = translated(
        source, checkpoint, options.root, naming, options.target, given, options.storage_options, settings
    )
    model = result.checkpoint
    if checkpoint.format == format.name and not format.naming and _shapes(model) == _shapes(checkpoint):
        model = dataclasses.replace(checkpoint)  # Its own writer keeps what only this format has.
    else:
        model.format, model.topology = TRANSLATED, Topology(dp=checkpoint.topology.dp)
        model.architecture, model.optimizer_is_optional = result.args, checkpoint.optimizer_is_optional
        model.groups = [group for group in model.groups if group.names or checkpoint.has_order]
        regroup_late(model, checkpoint.format, options)
    lifted = {}
    if not format.naming:
        model.side_files = [file for file in model.side_files if file.path not in (CONFIG, f"{model.tag}/{CONFIG}")]
        if checkpoint.format == "megatron":  # It has no files beside its iteration's folder, where others keep theirs.
            lifted = {file.path.removeprefix(f"{model.tag}/"): file for file in model.side_files}
            model.side_files = []
    output = format.lay_out(model, dataclasses.replace(options, config=result.config))
    output.notes[:0], output.warnings[:0] = result.notes, result.warnings
    if not format.naming:
        builder = LayoutBuilder(output.layout.sources, ())
        builder.layout, output.superseded = output.layout, None
        builder.add_file(CONFIG, json.dumps(result.config, indent=2).encode() + b"\n")
        for path, file in lifted.items():
            builder.copy_file(path, file)
    return output


def _weights_alone(checkpoint: Checkpoint) -> Checkpoint:
    """Without their optimizer, parameters can be fused however they were trained."""
    result = dataclasses.replace(checkpoint, tensors={}, groups=[], scalars={}, optimizer_problem=None)
    precision = checkpoint.training.precision
    for tensor in checkpoint.state_dict().values():
        if tensor.role is Role.MASTER and precision not in (None, tensor.dtype):
            tensor = derive(CAST, [tensor], str(precision), tensor.shape)
        result.add(tensor if tensor.role is Role.BUFFER else replace(tensor, role=Role.WEIGHT))
    checkpoint.account.drop({state.name for state in checkpoint.with_role(Role.STATE)}, "weights_only is set")
    return result


def regroup_late(model: Checkpoint, source_format: str, options: WriteOptions[Reshape]) -> None:
    """Apply --param-groups to a Megatron source. Its reader cannot, since the file has the names that are written."""
    if source_format == "megatron" and options.reading.param_groups and model.groups:
        document = read_settings(options.reading.param_groups, "--param-groups", options.storage_options)
        model.groups = [
            ParameterGroup(group.names, {k: v for k, v in (group.settings or {}).items() if k in _ADAM_SETTINGS})
            for group in model.groups
        ]
        regroup(model, GivenGroups.parse(document))


def _shapes(checkpoint: Checkpoint) -> dict[str, tuple[int, ...] | None]:
    return {name: tensor.shape if tensor else None for name, tensor in checkpoint.entries().items()}


def warn_of_other_names(model: Checkpoint, config: Mapping[str, Any]) -> list[str]:
    """Return a warning if an export without --hf has other names than the same model has on the hub."""
    if (sign := sign_in(all_names(model))) and ("model_type" in config or sign.naming == "torchtitan"):
        return [f"The tensors keep {sign.layout}, which transformers cannot load. Pass --hf auto for the hub's."]
    if "model_type" not in config or not (names := differing_names(model, config)):
        return []
    return [
        f"These names differ from those that transformers' save_pretrained writes: {some(names, 3)}. transformers "
        "loads them, but an inference server may not. Pass --hf auto for the hub's names."
    ]
