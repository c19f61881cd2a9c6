"""What `--hf` does: reads a checkpoint in whichever naming it has, and writes it in the one that is asked for."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from shardflow.checkpoint.model import Checkpoint
from shardflow.errors import CheckpointError, UnsupportedError
from shardflow.families.choice import choose_family
from shardflow.families.config import Evidence
from shardflow.families.family import Family, Naming
from shardflow.families.loading import family_files, load_family
from shardflow.families.model_types import as_held, as_saved
from shardflow.families.reading import read_model
from shardflow.families.settings import config_beside, recorded
from shardflow.families.signs import sign_in
from shardflow.families.values import Values
from shardflow.families.writing import framework_args, in_model_order, stored_name, write_model
from shardflow.settings.files import Document
from shardflow.storage.base import Store
from shardflow.text import some
from shardflow.transforms.selection import all_names
from shardflow.transforms.steps import Pad

HUB, IN_MEMORY = "hub", "transformers"


@dataclass(frozen=True)
class Request:
    #: `auto`, a family's name, or a file's address.
    hf: str
    #: The naming to write.
    naming: str
    model_config: Document | None
    values: Values
    storage_options: Mapping[str, Any]
    #: The options that the naming's formulas see as `target`.
    target: Mapping[str, Any] = field(default_factory=dict)


@dataclass
class Translation:
    checkpoint: Checkpoint
    #: What config.json is to hold.
    config: dict[str, Any]
    notes: list[str]
    warnings: list[str]
    #: The settings of the run that loads the result, in its framework's words.
    args: dict[str, Any] = field(default_factory=dict)
    #: The source's trained tensors that are left out, each with the reason.
    lost: dict[str, str] = field(default_factory=dict)


def translate(selected: Checkpoint, whole: Checkpoint, root: Store, request: Request) -> Translation:
    """`selected` is what filters and renames have left of `whole`, which was read from `root`."""
    notes: list[str] = []
    warnings: list[str] = []
    family = None if request.hf.lower() == "auto" else load_family(request.hf, request.storage_options)
    evidence = Evidence.of(whole.url, recorded(whole, root), request.model_config)
    if evidence.run.dump:
        notes.append(f"The model's settings are read from {evidence.run.dump}.")
    if request.hf.lower() == "auto":
        family = choose_family(selected, evidence, request.values, notes)
    _refuse_renamed_layout(selected, whole, family)
    if family is None:
        given = request.model_config.data if request.model_config else {}
        return _by_model_type(selected, given if "model_type" in given else config_beside(whole, root) | given, request)

    naming = _naming(family, request.naming)
    model = read_model(selected, family, evidence, request.values, notes, warnings)
    for name, reason in model.dropped.items():
        selected.account.drop([name], reason)
    padded = (name for name, one in model.weights if isinstance(one.step, Pad) and one.step.rows < one.step.padded)
    selected.account.trim(padded, "its vocabulary padding is removed")
    args = framework_args(model, naming, request.target, warnings)
    result = write_model(model, naming, args, request.target)
    if naming.order:
        result.order_given = whole.order_given and all_names(result).keys() == all_names(whole).keys()
        in_model_order(result, naming)
    dtype = request.target.get("dtype") or result.state_dict()[stored_name(model, naming, family.embedding)].dtype
    config = model.config | {"dtype": dtype, "torch_dtype": dtype}
    return Translation(result, config, notes, warnings, args, model.lost)


def _naming(family: Family, name: str) -> Naming:
    namings = {naming.name: naming for naming in family.namings} | {HUB: family.hub, IN_MEMORY: family.in_memory}
    if name not in namings:
        raise _not_in(name, family.model_type)
    return namings[name]


def _not_in(naming: str, model_type: str) -> UnsupportedError:
    families = [name for name, file in family_files().items() if naming in file.namings]
    return UnsupportedError(f"This {model_type} model cannot be written for {naming}, which has {', '.join(families)}.")


def _refuse_renamed_layout(selected: Checkpoint, whole: Checkpoint, family: Family | None) -> None:
    """The checkpoint's own names show its layout, which --rename could hide."""
    if sign := sign_in(names := all_names(whole)):
        is_read = family is None or any(naming.name == sign.naming for naming in family.namings)
        if not is_read or sign_in(all_names(selected)) is not sign:
            shown = [name for name in names if sign.pattern.search(name)]
            remedy = "Leave --rename out." if is_read else "Check the family, or pass --hf auto."
            raise CheckpointError(
                f"{whole.url} has {sign.layout} ({some(shown, 2)}), which --hf does not "
                f"convert {'under other names' if is_read else 'for this family'}.\n{sign.reason} {remedy}"
            )


def _by_model_type(checkpoint: Checkpoint, config: dict[str, Any], request: Request) -> Translation:
    if request.naming not in (HUB, IN_MEMORY):
        raise _not_in(request.naming, config["model_type"])
    result = (as_saved if request.naming == HUB else as_held)(checkpoint, config)
    note = f"The tensors are named by transformers' rules for {config['model_type']}. No shape is checked."
    return Translation(result, config, [note], [])
