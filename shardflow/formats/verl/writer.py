"""Lays out any checkpoint as rank files. The result has the form of the source: a role, a step or a run."""

import json
import posixpath
from collections.abc import Mapping, Sequence
from typing import Any

from shardflow.checkpoint.layout import LayoutBuilder
from shardflow.checkpoint.model import Checkpoint, SourceFile
from shardflow.checkpoint.output import Output
from shardflow.checkpoint.pointers import TRACKER
from shardflow.checkpoint.values import as_number
from shardflow.containers.torch_zip.writer import add_archive, pickle_archive
from shardflow.errors import CheckpointError
from shardflow.formats.options import WriteOptions
from shardflow.formats.side_files import MODEL_FILES
from shardflow.formats.verl.file_names import DATA_LOADER, EXTRA, FSDP_CONFIG, HUGGINGFACE, MODEL, OPTIMIZER, file_name
from shardflow.formats.verl.rank_state import RankStates
from shardflow.formats.verl.reader import Saved
from shardflow.formats.verl.target import Target, grid_of
from shardflow.options.formats import Reshape
from shardflow.text import counted, some

_CONFIG = f"{HUGGINGFACE}/config.json"


def lay_out_ranks(source: Checkpoint, options: WriteOptions[Reshape]) -> Output:
    saved = source.native if isinstance(source.native, Saved) else Saved()
    roles: list[Checkpoint] = [source, *saved.other_roles]
    builder = LayoutBuilder(source.sources, (tensor for role in roles for tensor in role.tensors.values()))
    output = Output(builder.layout, "", saved.step_folder)
    grid = grid_of(source, options.target)
    if saved.choice:
        source.warnings.remove(saved.choice)
    for role in roles:
        role.require_optimizer()
        if problem := role.settings_problem or role.ties_problem:
            raise CheckpointError(problem)
        output.warnings += role.warnings if role is not source else []
        target = Target(role, grid, options, output.warnings)
        _add_role(builder, target, output, has_config=bool(options.config))
    if options.config:
        builder.add_file(_CONFIG, json.dumps(options.config, indent=2).encode())
    for file in source.outer_files.values():
        builder.copy_file(file.path, file)
    if saved.step_folder:
        builder.add_file(TRACKER, saved.step_folder.removeprefix("global_step_").encode(), entry_point=True)
    names = f" of {' and '.join(posixpath.basename(role.tag) for role in roles)}" if saved.other_roles else ""
    output.summary = f"FSDP rank files{names} for {counted(grid.ranks, 'rank')}"
    output.summary += f" in {grid.replicas} replicas" if grid.replicas > 1 else ""
    output.notes, output.warnings = list(dict.fromkeys(output.notes)), list(dict.fromkeys(output.warnings))
    return output


def _add_role(builder: LayoutBuilder, target: Target, output: Output, has_config: bool) -> None:
    """`has_config` says that a translation has made a config.json, which takes the place of the source's."""
    source, saved, ranks = target.source, target.saved, target.grid.ranks
    folder = source.tag if saved.model else ""
    states = RankStates(builder, target)
    extra = saved.extra or [{} if saved.model else {"lr_scheduler": _scheduler(target)}]

    def add(kind: str, rank: int, value: Any) -> None:
        pickled = pickle_archive(builder, value, source.pickle_protocol, on_cpu=True)
        add_archive(builder, posixpath.join(folder, file_name(kind, ranks, rank)), pickled, entry_point=kind == MODEL)

    for rank in range(ranks):
        add(MODEL, rank, states.model(rank))
        if target.groups:
            add(OPTIMIZER, rank, states.optimizer(rank))
        add(EXTRA, rank, {"lr_scheduler": None} | extra[rank % len(extra)])
    config = {"FSDP_version": target.fsdp_version, "world_size": ranks}
    builder.add_file(posixpath.join(folder, FSDP_CONFIG), json.dumps(config, indent=4).encode())
    files = _own_files(source, ranks, output) if saved.model else _model_files(source)
    for path, file in files.items():
        if not (has_config and path == _CONFIG):
            builder.copy_file(path, file)
    _explain(target, extra, output)


def _scheduler(target: Target) -> dict[str, Any] | None:
    """Return the state of verl's LambdaLR at the source's step. The shape of the schedule is the job's own."""
    source = target.source
    saved = source.training.values.get("lr_scheduler.last_epoch")
    counts = (as_number(scalars.get("step")) for scalars in source.scalars.values())
    steps = as_number(saved.value) if saved else None, source.training.step, max(filter(None, counts), default=None)
    step = next((int(step) for step in steps if step is not None), None)
    if step is None or not target.groups:
        return None
    rates = [group.settings.get("lr") for group in target.groups]
    return {"last_epoch": step, "_step_count": step + 1, "_last_lr": rates, "lr_lambdas": [None] * len(rates)}


def _model_files(source: Checkpoint) -> dict[str, SourceFile]:
    return {f"{HUGGINGFACE}/{name}": file for name, file in source.files_near().items() if MODEL_FILES.fullmatch(name)}


def _own_files(source: Checkpoint, ranks: int, output: Output) -> dict[str, SourceFile]:
    files = {file.path: file for file in source.side_files if file.path != posixpath.join(source.tag, FSDP_CONFIG)}
    matches = {path: DATA_LOADER.fullmatch(path.removeprefix(f"{source.tag}/")) for path in files}
    loaders = [path for path, match in matches.items() if match and match[1]]
    if loaders and ranks != source.topology.dp:
        states = [files.pop(path) for path in loaders]
        count = max(len(states) * ranks // source.topology.dp, 1)
        files |= {posixpath.join(source.tag, f"data_{rank}.pt"): states[rank % len(states)] for rank in range(count)}
        output.warnings.append(
            "Each data_N.pt is a copy of one of the source's. It counts one rank's samples, so at another number of "
            "ranks the job can repeat or skip a part of the current epoch."
        )
    return files


def _explain(target: Target, extra: Sequence[Mapping[str, Any]], output: Output) -> None:
    source, grid = target.source, target.grid
    strategy, size = "fsdp" if target.fsdp_version == 1 else "fsdp2", grid.shards if grid.replicas > 1 else -1
    role = f" {source.tag}" if target.saved.model and source.tag else ""
    output.notes.append(f"Resume{role} with strategy={strategy} and fsdp_size={size}.")
    if not target.groups:
        output.notes.append("The source has no optimizer. Resume with checkpoint.load_contents=[model].")
    if "rng" in extra[0] and target.grid.ranks > len(extra):
        output.notes.append(f"Rank r has the random state of the source's rank r modulo {len(extra)}.")
    if source.differing:
        output.notes.append(f"These differ by rank, and rank 0's are written: {some(source.differing)}.")
    if source.unpadded_rows:
        output.notes.append(f"Vocabulary padding is removed from {some(source.unpadded_rows)}.")
    if target.fsdp_version == 1 and target.groups and not target.is_as_saved:
        output.notes.append("The optimizer is cut for verl's default wrap policy, with one FSDP unit for each block.")
    if target.saved.model is None:
        step = "N" if source.training.step is None else source.training.step
        output.notes.append(f"These files are for torch 2.13. verl's trainer wants them in global_step_{step}/actor.")
        others = dict.fromkeys(str(leaf.path[0]) for leaf in source.training.values.values())
        if left := [*others, *source.training.not_portable]:
            output.notes.append(f"verl keeps the step, and has no place for the rest of: {some(left, 12)}.")
