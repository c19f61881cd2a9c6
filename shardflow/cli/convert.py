"""The commands that describe and convert a checkpoint."""

import contextlib
import logging
from typing import TYPE_CHECKING, Annotated

import typer

import shardflow
from shardflow.cli import output
from shardflow.cli.commands import Json, Parameters, command
from shardflow.cli.running import run_verb
from shardflow.options.checkpoints import ExportOptions, InspectOptions, ReshapeOptions
from shardflow.text import counted, format_size, some

if TYPE_CHECKING:
    from shardflow import CheckpointInfo, Result
    from shardflow.checkpoint.account import AccountEntry

_ROWS_SHOWN = 40
_FORMAT_NAMES = {
    "deepspeed": "DeepSpeed",
    "universal": "DeepSpeed Universal",
    "dcp": "PyTorch DCP",
    "torch": "torch.save",
}


@command(InspectOptions)
def inspect(
    parameters: Parameters,
    all_tensors: Annotated[bool, typer.Option("--all", help="List every tensor, however many there are.")] = False,
    as_json: Json = False,
) -> None:
    """Describe a checkpoint from its headers."""
    from shardflow.cli.progress import showing_progress

    with showing_progress("inspect") if parameters["stats"] else contextlib.nullcontext():
        info = shardflow.inspect(**parameters)
    for warning in info.warnings:
        logging.getLogger("shardflow").warning(warning)
    if as_json:
        output.show_json(info)
    else:
        show_checkpoint(info, all_tensors)


@command(ExportOptions)
def export(parameters: Parameters, as_json: Json = False) -> None:
    """Write a checkpoint's weights as plain safetensors or torch files."""
    run_verb("export", parameters, show_result, as_json)


@command(ReshapeOptions)
def reshape(parameters: Parameters, as_json: Json = False) -> None:
    """Write a checkpoint for another topology, ZeRO stage or format. What is not given stays as it is."""
    run_verb("reshape", parameters, show_result, as_json)


def show_result(result: "Result") -> None:
    amount = f"{counted(len(result.files), 'file')}, {format_size(result.size)}"
    left_out = f" Left out: {some(result.left_out, 8)}." if result.left_out else ""
    if result.status == "planned":
        output.show(f"Would write {result.summary} to {result.destination}: {amount}.{left_out}")
        rows = [
            (file.path, format_size(file.size), f"from {counted(len(file.reads), 'file')}" if file.reads else "")
            for file in result.files
        ]
        output.show_table(rows, _ROWS_SHOWN, "--json lists them all")
        show_account(result)
        output.show(f"{output.describe_traffic(result)} That is {counted(result.units, 'work unit')}.")
        output.show_time(result)
    elif result.status == "unchanged":
        held = f"{result.summary}; {amount}"
        output.show(f"Nothing to do: {result.destination} already holds this result ({held}).{left_out}")
    else:
        output.show(f"Wrote {result.summary} to {result.destination}: {amount} in {result.seconds:.1f} s.{left_out}")
        if result.units_resumed:
            output.show(
                f"{result.units_resumed:,} of {counted(result.units, 'work unit')} were done by an earlier run."
            )
    output.show_notes(result.notes, result.flow_run)


def show_account(result: "Result") -> None:
    alike: dict[tuple[str, str], list[AccountEntry]] = {}
    for entry in result.account:
        alike.setdefault((entry.fate, entry.reason), []).append(entry)
    output.show("What becomes of the stored keys and files:")
    rows = [
        (fate, f"{sum(one.count for one in group):,}", some((one.keys for one in group), 3) + f": {why}" * bool(why))
        for (fate, why), group in alike.items()
    ]
    output.show_table(rows, _ROWS_SHOWN, "--json lists them all")


def show_checkpoint(info: "CheckpointInfo", all_tensors: bool) -> None:
    trainable = "" if info.trainable_parameters is None else f" ({info.trainable_parameters:,} trainable)"
    has_ranks = info.format in ("deepspeed", "dcp")
    facts = {
        "format": f"{_FORMAT_NAMES.get(info.format, info.format)} {info.deepspeed_version or ''}".strip(),
        "topology": f"{info.topology} ({counted(info.topology.world_size, 'rank')})" if has_ranks else None,
        "ZeRO stage": info.zero_stage,
        "expert parallel": info.expert_parallel_size,
        "stage starts": ",".join(map(str, info.stage_starts)) if info.stage_starts else None,
        "precision": info.precision,
        "step": info.step,
        "global batch": info.global_batch_size,
        "parameters": f"{info.parameters:,}{trainable}",
        "files": f"{info.files:,} ({format_size(info.size)})",
    }
    output.show(info.url)
    output.show_table([(label, str(value)) for label, value in facts.items() if value is not None])
    output.show("Size by role")
    output.show_table([(role, format_size(size)) for role, size in info.size_by_role.items()])
    if any(tensor.zeros is not None for tensor in info.tensors):
        _show_stats(info)
        return
    rows: dict[str, list[str]] = {}
    for tensor in info.tensors:
        row = rows.setdefault(tensor.name, [tensor.name, str(list(tensor.shape)), tensor.dtype, ""])
        row[3] = f"{row[3]} {tensor.role}".strip()
    ties = [[alias, "", "", f"tied to {name}"] for alias, name in info.aliases.items()]
    output.show("Tensors")
    output.show_table([*rows.values(), *ties], None if all_tensors else _ROWS_SHOWN, "--all lists them")


def _show_stats(info: "CheckpointInfo") -> None:
    """Every tensor is listed, since reading them all took long and any one may be the odd one."""
    rows = [("name", "role", "shape", "type", "norm", "min", "max", "zeros", "non-finite")]
    for one in info.tensors:
        norm, least, most = ("" if number is None else f"{number:.4g}" for number in (one.norm, one.min, one.max))
        counts = f"{one.zeros:,}", f"{one.non_finite:,}"
        rows.append((one.name, one.role, str(list(one.shape)), one.dtype, norm, least, most, *counts))
    output.show("Tensors")
    output.show_table(rows)
    if odd := [f"{one.name} ({one.role})" for one in info.tensors if one.non_finite]:
        output.show(f"These hold NaN or Inf: {some(odd)}.")
