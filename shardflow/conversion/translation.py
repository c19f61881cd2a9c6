"""Gives a checkpoint the names that its target needs: those that --hf asks for, or those that the format declares."""

import dataclasses
import json
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from shardflow.checkpoint.layout import LayoutBuilder
from shardflow.checkpoint.model import Checkpoint, Tensor
from shardflow.checkpoint.output import Output
from shardflow.checkpoint.topology import Topology
from shardflow.conversion.model_config import CONFIG
from shardflow.families.model_types import differing_names
from shardflow.families.signs import sign_in
from shardflow.formats import registry
from shardflow.formats.options import WriteOptions
from shardflow.formats.protocol import WritableFormat
from shardflow.options.errors import flag_for
from shardflow.options.formats import Export, Reshape
from shardflow.settings.files import Document, read_document
from shardflow.storage.base import Store
from shardflow.text import some
from shardflow.transfer.reading.filling import read_elements
from shardflow.transforms.selection import all_names

if TYPE_CHECKING:
    from shardflow.families.translation import Translation

#: The `format` of a translated checkpoint. No writer takes it for its own, since it has no `native` part.
TRANSLATED = "translated"


def given_config(options: Export | Reshape, storage_options: Mapping[str, Any]) -> Document | None:
    if not options.model_config:
        return None
    document = read_document(options.model_config, "--model-config", storage_options)
    if not isinstance(document.data, dict):
        raise document.error((), "--model-config must map fields to values, as a config.json does.")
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
    needed = naming_of(checkpoint) != format.naming if format.naming else bool(target.hf)
    given = [flag_for(name) for name in ("hf", "model_config", "drop_expert_bias") if getattr(target, name)]
    if needed and not given and format.naming == "transformers" and naming_of(checkpoint) is None:
        # A training job holds these names already. Only with a config can they be told from the hub's.
        has_config = checkpoint.side_file(CONFIG) or "hf_config" in checkpoint.architecture
        return bool(has_config) and not any(".lora_" in name for name in checkpoint.state_dict())
    if given and not needed:
        checkpoint.warnings.append(f"{checkpoint.url} keeps its names, so nothing is translated by {some(given)}.")
    return needed


def lay_out_translated(checkpoint: Checkpoint, format: WritableFormat, options: WriteOptions[Reshape]) -> Output:
    """Lay out a reshape in the format's own naming, or else as the transformers model holds its tensors.

    `options.config` is the source's config.json, if an earlier step has changed it.
    """
    checkpoint.require_masters()
    naming, settings = format.naming or "transformers", dataclasses.asdict(options.settings)
    given = given_config(options.target, options.storage_options)
    given = given or (Document(CONFIG, options.config) if options.config else None)
    result = translated(
        checkpoint, checkpoint, options.root, naming, options.target, given, options.storage_options, settings
    )
    model = result.checkpoint
    if checkpoint.format == format.name and not format.naming and _shapes(model) == _shapes(checkpoint):
        model = dataclasses.replace(checkpoint)  # Its own writer keeps what only this format has.
    else:
        model.format, model.topology = TRANSLATED, Topology(dp=checkpoint.topology.dp)
        model.architecture, model.optimizer_is_optional = result.args, checkpoint.optimizer_is_optional
    if not format.naming:
        model.side_files = [file for file in model.side_files if file.path not in (CONFIG, f"{model.tag}/{CONFIG}")]
    output = format.lay_out(model, dataclasses.replace(options, config=result.config))
    output.notes[:0], output.warnings[:0] = result.notes, result.warnings
    if not format.naming:
        builder = LayoutBuilder(output.layout.sources, ())
        builder.layout, output.superseded = output.layout, None
        builder.add_file(CONFIG, json.dumps(result.config, indent=2).encode() + b"\n")
    return output


def _shapes(checkpoint: Checkpoint) -> dict[str, tuple[int, ...] | None]:
    return {name: tensor.shape if tensor else None for name, tensor in checkpoint.entries().items()}


def warn_of_other_names(model: Checkpoint, config: Mapping[str, Any]) -> list[str]:
    """Return a warning if an export without --hf has other names than the same model has on the hub."""
    if "model_type" not in config or not (names := differing_names(model, config)):
        return []
    return [
        f"These names differ from those that transformers' save_pretrained writes: {some(names, 3)}. transformers "
        "loads them, but an inference server may not. Pass --hf auto for the hub's names."
    ]
