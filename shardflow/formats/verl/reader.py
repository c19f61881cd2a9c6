"""Reads a role's rank files into a checkpoint. From a step's folder it reads every role, and returns the actor."""

import json
import posixpath
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from shardflow.checkpoint.leaves import Leaves
from shardflow.checkpoint.model import Checkpoint, Role, SourceFile, Sources
from shardflow.checkpoint.topology import Topology
from shardflow.checkpoint.values import as_number, as_view, same, type_name
from shardflow.containers.distributed_tensors.reader import Share, as_share
from shardflow.containers.stored import Stored, add_leaves
from shardflow.containers.torch_zip.reader import open_archives
from shardflow.errors import UnsupportedError
from shardflow.formats.options import ReadOptions
from shardflow.formats.state_dict.optimizer import read_optimizer
from shardflow.formats.state_dict.roles import add_model
from shardflow.formats.verl import file_names, units
from shardflow.formats.verl.discovery import Found, files_by_kind, files_under
from shardflow.formats.verl.file_names import EXTRA, FSDP_CONFIG, LORA_META, MODEL, OPTIMIZER, STEP_FOLDER
from shardflow.formats.verl.joining import are_different, join, refuse_mixed, shares_of
from shardflow.formats.verl.optimizer import Model, Named, name_states
from shardflow.formats.verl.parameters import head_ties, parameter_shapes
from shardflow.storage.base import Entry, Listing, Store
from shardflow.text import MIB, json_object, some

#: Where a job that saves everything in one file for each rank keeps the model.
_MODEL_KEYS = ("model", "state_dict", "model_state_dict", "model_state", "module")
_STEP_KEYS = ("lr_scheduler.last_epoch", "global_step", "step", "scheduler.last_epoch")
_LORA_MATRIX = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_(?:embedding_)?A\..+")


@dataclass
class Saved:
    """How a role was saved, which a reshape keeps."""

    fsdp_version: int = 2
    #: Rank 0's share of each tensor that is cut.
    shares: dict[str, Share] = field(default_factory=dict)
    #: The state dict's `_metadata`.
    metadata: Any = None
    model: Model | None = None
    optimizer: Named | None = None
    #: Each rank's scheduler and random state.
    extra: list[Any] = field(default_factory=list)

    # What lies around the first role, if the user named a step's folder or a run's root.
    other_roles: list["Checkpoint[Saved]"] = field(default_factory=list)
    step_folder: str = ""
    #: The warning that only the first role is used. It does not apply where every role is written.
    choice: str = ""


def read_checkpoint(root: Store, found: Found, options: ReadOptions) -> Checkpoint[Saved]:
    sources = Sources()
    first, *others = (_RoleReader(root, *role, sources, options).read() for role in found.roles.items())
    saved = first.native
    saved.other_roles, saved.step_folder = others, found.step
    first.outer_files = {file.path.removeprefix(f"{found.step}/"): _source(file) for file in found.others}
    if others:
        saved.choice = (
            f"{root.url(found.step)} holds several models, and {posixpath.basename(first.tag)} is the one that is "
            f"used. For another, give its folder: {some(other.url for other in others)}."
        )
        first.warnings.append(saved.choice)
    for path in (path for other in others for path in other.account.dropped_files):
        first.account.drop_file(path, "it belongs to another model of the step")
    for file in (*first.outer_files.values(), *first.side_files):
        if file_names.DATA_LOADER.fullmatch(posixpath.basename(file.path)):
            first.account.drop_file(file.path, "it is the position of verl's data loader")
    return first


def _source(file: Entry) -> SourceFile:
    return SourceFile(file.path, file.size, file.version)


class _RoleReader:
    def __init__(self, root: Store, folder: str, listing: Listing, sources: Sources, options: ReadOptions) -> None:
        self._root, self._options, self._saved = root, options, Saved()
        kinds = (MODEL,) if options.reading.working_weights else (MODEL, OPTIMIZER, EXTRA)
        self._files = files_by_kind(root, folder, listing, kinds)
        topology = Topology(dp=len(self._files[MODEL]))
        self._checkpoint = Checkpoint(
            format="verl", url=root.url(folder), tag=folder, sources=sources, native=self._saved, topology=topology
        )
        own = [file.path for files in self._files.values() for file in files]
        own += [file.path for name, file in listing.files.items() if file_names.VERL_FILE.fullmatch(name)]
        for name, file in listing.files.items():
            if (parsed := file_names.parse(name)) and parsed.kind not in kinds:
                self._checkpoint.account.unopened[file.path] = parsed.kind == OPTIMIZER
        self._checkpoint.side_files = list(map(_source, files_under(root, folder, listing, own)))

    def read(self) -> Checkpoint[Saved]:
        checkpoint, saved, reading = self._checkpoint, self._saved, self._options.reading
        models, optimizers, extra = _split(self._open(MODEL), checkpoint.url)
        shares = self._join_model(models)
        config = self._json("config.json")
        ties: Any = (*head_ties(checkpoint.module, config), *reading.tie)  # mypy expects the form that users type.
        reading = replace(reading, tie=ties)
        saved.metadata = getattr(models[0], "_metadata", None)
        modules = units.recorded_modules(saved.metadata or {})
        is_first = modules or any(share.dtensor is None for share in saved.shares.values())
        saved.fsdp_version = 1 if is_first or self._json(FSDP_CONFIG).get("FSDP_version") == 1 else 2
        shapes = parameter_shapes(checkpoint.module, reading)
        saved.model = Model(
            shapes,
            (modules or units.default_modules(shapes)) if saved.fsdp_version == 1 else None,
            [next((share.index for share in own.values()), 0) for own in shares],
        )
        kind = OPTIMIZER if OPTIMIZER in self._files else MODEL
        if not reading.working_weights and (optimizers := self._open(OPTIMIZER) or optimizers):
            self._add_optimizer(optimizers, self._urls(kind), saved.model)
        add_model(checkpoint, reading, self._root, self._roles(), self._options.param_groups)
        if EXTRA in self._files:
            extra = [own | _as_dict(more) for own, more in zip(extra, self._open(EXTRA), strict=True)]
        self._add_training_state(extra, self._urls(EXTRA if EXTRA in self._files else MODEL))
        self._add_adapter_config(config)
        checkpoint.account.hold(checkpoint.module)
        return checkpoint

    def _urls(self, kind: str) -> list[str]:
        return [self._root.url(file.path) for file in self._files[kind]]

    def _open(self, kind: str) -> list[Any]:
        checkpoint = self._checkpoint
        archives = open_archives(self._root, self._files.get(kind, []), checkpoint.sources)
        for file in self._files.get(kind, []):
            checkpoint.account.drop_file(file.path, "it describes the device mesh, or is another rank's own state")
        for rank, archive in enumerate(archives):
            checkpoint.pickle_protocol = max(checkpoint.pickle_protocol, archive.protocol)
            # Nothing else tells one rank's flat tensors from another's. Any rank's extra state will do.
            if kind != EXTRA and (was := file_names.parse(f"{archive.saved_as}.pt")):
                url = self._urls(kind)[rank]
                if was.rank != rank:
                    refuse_mixed(f"{url} was saved as {archive.saved_as}.pt, so it is not rank {rank}'s file.", url)
        return [archive.value for archive in archives]

    def _json(self, name: str) -> dict[str, Any]:
        file = self._checkpoint.side_file(name)
        return json_object(self._root.read(file, 0, file.size)) if file and file.size < 16 * MIB else {}

    def _join_model(self, ranks: Sequence[dict[Any, Any]]) -> list[dict[Any, Share]]:
        checkpoint, urls = self._checkpoint, self._urls(MODEL)
        shares = shares_of(urls, ranks)
        self._saved.shares = shares[0]
        layout = {id(value): value for own in shares for share in own.values() for value in share.layout}
        checkpoint.layout_values = list(layout.values())
        for rank, url in zip(ranks, urls, strict=True):
            if odd := sorted(map(str, rank.keys() ^ ranks[0].keys())):
                refuse_mixed(f"{urls[0]} and {url} do not hold the same names: {some(odd, 3)}.", url)
        leaves: Leaves = {}
        for name, value in ranks[0].items():
            if str(name).endswith("flat_param"):
                raise UnsupportedError(
                    f"{urls[0]} holds {name}, a flat parameter that records no names or shapes.\n"
                    "Load it in FSDP, and save it with SHARDED_STATE_DICT in place of LOCAL_STATE_DICT."
                )
            if any(name in own for own in shares):
                value = join(name, [own.get(name) for own in shares], urls)
            elif view := as_view(value):
                copies = [as_view(rank[name]) for rank in ranks]
                if not all(copy and not are_different(view, copy) for copy in copies):
                    self._note_differing(name, any(not copy or copy.shape != view.shape for copy in copies))
            elif not str(name).endswith("_extra_state"):
                raise UnsupportedError(f"{name} in {urls[0]} is a {type_name(value)}, and not a tensor that is known.")
            add_leaves(leaves, (str(name),), value)
        checkpoint.module = {name: leaf.value for name, leaf in leaves.items()}
        if not any(isinstance(value, Stored) for value in checkpoint.module.values()):
            raise UnsupportedError(f"{urls[0]} holds no model's tensors.")
        return shares

    def _note_differing(self, name: str, in_shape: bool) -> None:
        """A buffer such as a running mean is each rank's own. A weight that differs is a piece of an unknown whole."""
        if in_shape or name.endswith(("weight", ".bias")) or not self._saved.shares:
            raise UnsupportedError(
                f"{name} differs between the ranks' files in {self._checkpoint.url}, and is a plain tensor that does "
                "not say how it is cut.\nIf each file holds a whole model, give the path of one file."
            )
        self._checkpoint.differing.append(name)

    def _add_optimizer(self, ranks: Sequence[Any], urls: Sequence[str], model: Model) -> None:
        checkpoint = self._checkpoint
        for rank in filter(lambda rank: isinstance(rank, dict), ranks):
            others = {f"optimizer.{key}": value for key, value in rank.items() if key not in ("state", "param_groups")}
            checkpoint.account.hold(others)
            checkpoint.account.drop(others, "it is no part of the state of torch's optimizers")
        try:
            named = name_states(ranks, urls, model, self._options.param_groups)
        except UnsupportedError as reason:
            checkpoint.optimizer_problem = f"The optimizer in {checkpoint.url} cannot be read: {reason}"
            return
        self._read_counts(named.saved)
        if read_optimizer(checkpoint, named.saved, None):
            self._saved.optimizer = named

    def _read_counts(self, saved: Mapping[str, Any]) -> None:
        """Only rank 0's step counts have been read, and with `use_orig_params` it lacks some parameters."""
        known: dict[int | None, bytes] = {}
        for view in filter(None, map(as_view, saved.values())):
            storage = view.storage
            if storage.data is None and storage.nbytes == 4:  # A CRC32 tells any two values of four bytes apart.
                file = self._checkpoint.sources.files[storage.file]
                storage.data = known.get(storage.crc) or bytes(self._root.read(file, storage.offset, storage.nbytes))
                known[storage.crc] = storage.data

    def _roles(self) -> dict[str, Role]:
        """verl gives its optimizer every parameter. Beside LoRA's, those that it keeps no state for are frozen."""
        checkpoint, shares = self._checkpoint, self._saved.shares
        plain = (name for name, value in checkpoint.module.items() if isinstance(value, Stored) and name not in shares)
        listed = [name for group in checkpoint.groups for name in group.names]
        held = set(listed)
        roles = {name: Role.BUFFER for name in plain if shares and name not in held}
        trained = {tensor.name for tensor in checkpoint.with_role(Role.STATE)}
        if any(".lora_" in name for name in trained):
            roles |= {name: Role.FROZEN for name in listed if name not in trained and ".lora_" not in name}
        return roles

    def _add_training_state(self, ranks: Sequence[dict[Any, Any]], urls: Sequence[str]) -> None:
        training = self._checkpoint.training
        self._saved.extra = list(ranks) if any(ranks) else []
        for rank, url in zip(ranks, urls, strict=True):
            if not same(rank.get("lr_scheduler"), ranks[0].get("lr_scheduler")):
                refuse_mixed(f"{urls[0]} and {url} disagree on the state of the scheduler.", url)
        add_leaves(training.values, (), {key: value for key, value in ranks[0].items() if value is not None})
        training.differing = [(key,) for key, own in ranks[0].items() if not all(same(own, r.get(key)) for r in ranks)]
        training.other_ranks, training.ranks_keep_values = _own_values(ranks), True
        counts = (as_number(training.values[key].value) for key in _STEP_KEYS if key in training.values)
        folders = map(STEP_FOLDER.fullmatch, self._checkpoint.url.split("/")[-2:])
        steps = [*(count for count in counts if type(count) is int), *(int(match[1]) for match in folders if match)]
        training.step = steps[0] if steps else None

    def _add_adapter_config(self, config: Mapping[str, Any]) -> None:
        """verl records LoRA's rank and scale, and the tensors' names show which modules it adapts."""
        meta = self._json(LORA_META)
        targets = [match[1] for name in self._checkpoint.module if (match := _LORA_MATRIX.fullmatch(name))]
        if targets and meta.get("lora_alpha"):
            base = {"base_model_name_or_path": config.get("_name_or_path") or None}
            document = {"peft_type": "LORA", **base, **meta, "target_modules": targets}
            self._checkpoint.adapter_config = json.dumps(document, indent=2).encode()


def _own_values(ranks: Sequence[dict[Any, Any]]) -> dict[str, Any]:
    """Return what the ranks after the first hold alone. Those that a reshape added only repeat the earlier ones."""
    count = next((rank for rank in range(1, len(ranks)) if same(ranks[rank], ranks[0])), len(ranks))
    return {
        f"rank_{rank}.{key}": value
        for rank, own in enumerate(ranks)
        for key, value in own.items()
        if not same(value, ranks[0 if rank < count else rank % count].get(key))
    }


def _as_dict(value: Any) -> dict[Any, Any]:
    return value if isinstance(value, dict) else {EXTRA: value}


def _split(files: Sequence[Any], url: str) -> tuple[list[dict[Any, Any]], list[Any], list[dict[Any, Any]]]:
    """Return each rank's model, optimizer and other state. A job without verl may save them all in one file."""
    if not all(isinstance(file, dict) for file in files):
        raise UnsupportedError(f"The rank files in {url} hold no state dicts.")
    key = next((key for key in _MODEL_KEYS if isinstance(files[0].get(key), dict)), None)
    if key is None:
        return list(files), [], [{} for _ in files]
    optimizers = [name for name, value in files[0].items() if isinstance(value, dict) and "param_groups" in value]
    if len(optimizers) > 1:
        raise UnsupportedError(f"The rank files in {url} hold several optimizers: {some(optimizers)}.")
    rest = [{name: value for name, value in file.items() if name not in (key, *optimizers)} for file in files]
    for name, value in rest[0].items():
        leaves: Leaves = {}
        add_leaves(leaves, (str(name),), value)
        if any(as_share(path, leaf.value) for path, leaf in leaves.items()):
            raise UnsupportedError(f"The rank files in {url} hold sharded tensors under {name!r}, beside the model's.")
    return [file[key] for file in files], [file[name] for name in optimizers for file in files], rest
