"""A request, checked and put in one form before any work starts."""

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from shardflow.checkpoint.dtypes import SHORT_NAMES
from shardflow.checkpoint.topology import Topology
from shardflow.errors import CheckpointError, UsageError
from shardflow.formats.weights import FILE_NAMES, ExportOptions
from shardflow.storage.urls import refuse_credentials
from shardflow.text import parse_size

Location = str | os.PathLike[str]
StorageOptions = Mapping[str, Any]


@dataclass(frozen=True)
class Source:
    """A checkpoint, and how to read it."""

    url: str
    tag: str | None
    param_groups: str | None
    per_rank_state: tuple[str, ...]
    working_weights: bool
    options: StorageOptions = field(repr=False)

    @classmethod
    def of(
        cls,
        source: Location,
        tag: str | None = None,
        param_groups: Location | None = None,
        per_rank_state: Sequence[str] = (),
        working_weights: bool = False,
        source_options: StorageOptions | None = None,
    ) -> "Source":
        return cls(
            url=_address(source, "The source"),
            tag=None if tag is None else str(tag).strip().rstrip("/"),
            param_groups=None if param_groups is None else _address(param_groups, "--param-groups"),
            per_rank_state=(per_rank_state,) if isinstance(per_rank_state, str) else tuple(per_rank_state),
            working_weights=working_weights,
            options=dict(source_options or {}),
        )


@dataclass(frozen=True)
class Reshape:
    dp: int | None
    zero_stage: int | None
    ds_config: str | None


@dataclass(frozen=True)
class Job:
    source: Source
    target: ExportOptions | Reshape
    destination: str
    workers: int
    memory: int
    dry_run: bool
    overwrite: bool
    destination_options: StorageOptions = field(repr=False)

    @property
    def verb(self) -> str:
        return "reshape" if isinstance(self.target, Reshape) else "export"


def export_job(
    *,
    format: str,
    dtype: str | None,
    max_shard_size: int | str,
    with_optimizer: bool,
    trainable_only: bool,
    **common: Any,
) -> Job:
    if with_optimizer and common["working_weights"]:
        raise UsageError("--working-weights reads no optimizer files, so it cannot go with --with-optimizer.")
    if dtype is not None:
        given = str(dtype).strip().lower().removeprefix("torch.")
        dtype = given if given in SHORT_NAMES.values() else SHORT_NAMES[_choice(given, SHORT_NAMES, "--dtype")]
    format, shard_size = (
        _choice(format, FILE_NAMES, "--format"),
        parse_size(max_shard_size, "--max-shard-size"),
    )
    return _job(ExportOptions(format, dtype, shard_size, with_optimizer, trainable_only), **common)


def reshape_job(
    *,
    pp: int | None,
    tp: int | None,
    dp: int | None,
    zero_stage: int | None,
    ds_config: Location | None,
    **common: Any,
) -> Job:
    wanted = Topology(*(1 if size is None else size for size in (pp, tp, dp)))
    if zero_stage is not None and (type(zero_stage) is not int or zero_stage not in (1, 2, 3)):
        raise UsageError(f"--zero-stage must be 1, 2 or 3, not {zero_stage!r}.")
    if wanted.pp > 1 or wanted.tp > 1:
        raise CheckpointError(
            "Writing pipeline or tensor parallel checkpoints is not supported yet. Only --dp can change."
        )
    return _job(Reshape(dp, zero_stage, None if ds_config is None else _address(ds_config, "--ds-config")), **common)


def _job(
    target: ExportOptions | Reshape,
    *,
    destination: Location,
    workers: int,
    memory: int | str,
    dry_run: bool,
    overwrite: bool,
    destination_options: StorageOptions | None,
    **source: Any,
) -> Job:
    if type(workers) is not int or workers < 1:
        raise UsageError(f"--workers must be a whole number of at least 1, not {workers!r}.")
    url, budget = _address(destination, "The destination"), parse_size(memory, "--memory")
    return Job(Source.of(**source), target, url, workers, budget, dry_run, overwrite, dict(destination_options or {}))


def _choice(value: str, allowed: Collection[str], option: str) -> str:
    chosen = str(value).strip().lower()
    if chosen not in allowed:
        raise UsageError(f"{option} must be one of {', '.join(allowed)}, not {value!r}.")
    return chosen


def _address(location: Location, what: str) -> str:
    """Spaces around an address come from copying it, unless a folder really has that name."""
    url = os.fspath(location)
    url = url if os.path.lexists(url) else url.strip()
    if not url or "\0" in url:
        raise UsageError(f"{what} must be a path or a URL, not {url!r}.")
    refuse_credentials(url)
    return url
