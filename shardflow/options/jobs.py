"""A verb's checked options, grouped as the engine takes them."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from shardflow.options.arguments import Location, StorageOptions
from shardflow.options.checkpoints import (
    DiffOptions,
    ExportOptions,
    MigrateOptions,
    OpenOptions,
    ReshapeOptions,
    ValidateOptions,
    VerifyOptions,
)
from shardflow.options.common import FromSource
from shardflow.options.fields import options_of, part_of
from shardflow.options.formats import Export, Reading, Reshape
from shardflow.options.placement import RelaunchOptions


@dataclass(frozen=True)
class Source:
    """A checkpoint, and how to read it."""

    url: str
    reading: Reading
    options: StorageOptions = field(repr=False)
    #: Whether it is read for an export without the optimizer.
    weights_only: bool = False

    @classmethod
    def of(cls, source: Location, **options: Any) -> "Source":
        """The source that `inspect` would read, given these arguments."""
        return source_in(OpenOptions(source, **options))

    def others(self, urls: Sequence[str], reading: Reading | None = None) -> tuple["Source", ...]:
        """Return further sources of the same job, which are read for their weights.

        The storage options are for one kind of store: this source's, or if it is on a disk the first bucket's. So a
        bucket's token is never sent to another service.
        """
        schemes = [_scheme(self.url), *(scheme for scheme in map(_scheme, urls) if scheme != "hf")]
        served = next(filter(None, schemes), "")
        return tuple(
            Source(url, reading or Reading(), self.options if _scheme(url) == served else {}, weights_only=True)
            for url in urls
        )


def _scheme(url: str) -> str:
    scheme = url.partition("://")[0].lower() if "://" in url else ""
    return {"file": "", "s3a": "s3", "gcs": "gs", "abfs": "az", "abfss": "az"}.get(scheme, scheme)


@dataclass(frozen=True)
class Job:
    source: Source
    #: None copies the files as they are.
    target: Export | Reshape | None
    destination: str
    workers: int
    memory: int
    dry_run: bool
    overwrite: bool
    destination_options: StorageOptions = field(repr=False)
    include_incomplete: bool = False
    #: The further checkpoints that the result is computed from.
    others: tuple[Source, ...] = ()
    bandwidth: int | None = None
    #: How many threads the cluster has that runs the job, if one does.
    cluster_threads: int = 0

    @property
    def verb(self) -> str:
        return "migrate" if self.target is None else "reshape" if isinstance(self.target, Reshape) else "export"

    @property
    def options(self) -> dict[str, Any]:
        """What a manifest records of it."""
        return asdict(self.target) | asdict(self.source.reading) if self.target else {}

    @property
    def names_files(self) -> bool:
        """Whether one of those options names a file of settings or a preset."""
        groups = [self.source.reading, *([self.target] if self.target else [])]
        return any(option.names and getattr(one, name) for one in groups for name, option in options_of(one).items())


@dataclass(frozen=True)
class Check:
    """A job that only reads. `verify` compares the source with `other`, or with its manifest if there is none."""

    source: Source
    workers: int
    memory: int
    deep: bool = False
    other: Source | None = None
    hf: str | None = None
    base: str | None = None


@dataclass(frozen=True)
class Diffing:
    """A `diff` from `source` to `other`. Without `workers` it takes every core."""

    source: Source
    other: Source
    workers: int | None
    memory: int
    hf: str | None


def source_in(options: FromSource) -> Source:
    return Source(options.source, part_of(options, Reading), options.source_options)


def job_for(options: ExportOptions | ReshapeOptions | RelaunchOptions | MigrateOptions) -> Job:
    target: Export | Reshape | None = None
    if not isinstance(options, MigrateOptions):
        target = part_of(options, Export) if isinstance(options, Export) else part_of(options, Reshape)
    source = replace(source_in(options), weights_only=isinstance(target, Export) and not target.with_optimizer)
    others = source.others([target.base]) if isinstance(target, Export) and target.base else ()
    return part_of(options, Job, source=source, target=target, others=others)


def check_for(options: ValidateOptions | VerifyOptions) -> Check:
    other = None
    if isinstance(options, VerifyOptions) and options.destination is not None:
        other = Source(options.destination, Reading(), options.destination_options)
    return part_of(options, Check, source=source_in(options), other=other)


def diffing_for(options: DiffOptions) -> Diffing:
    other = Source(options.destination, Reading(), options.destination_options)
    return part_of(options, Diffing, source=source_in(options), other=other)
