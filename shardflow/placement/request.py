"""A request to place ranks, checked before anything is read."""

from dataclasses import dataclass, field

from shardflow.options.arguments import StorageOptions
from shardflow.options.checks import one_of, optional
from shardflow.options.fields import check_option, declaration, part_of
from shardflow.options.formats import Reading
from shardflow.options.jobs import Source
from shardflow.options.placement import PlaceOptions, RelaunchOptions, Searching
from shardflow.placement.cluster.files import FreeDevices, parse_excluded_hosts, parse_free_devices
from shardflow.placement.launchers import FREEDOMS


@declaration
class Placing(Searching):
    """What `place` and `relaunch` share. Without `ops` or `traces`, the traffic is estimated from a checkpoint."""

    cluster: str
    free_devices: FreeDevices | None  # type: ignore[assignment]
    workers: int
    options: StorageOptions = field(repr=False)


@dataclass(frozen=True)
class PlaceJob:
    placing: Placing
    checkpoint: Source | None
    destination: str
    dry_run: bool
    bandwidth: int | None
    overwrite: bool
    destination_options: StorageOptions = field(repr=False)


def placing_on(cluster: str, options: PlaceOptions | RelaunchOptions) -> Placing:
    return part_of(
        options,
        Placing,
        cluster=cluster,
        free_devices=check_option("free_devices", optional(parse_free_devices), options.free_devices),
        exclude_hosts=parse_excluded_hosts(options.exclude_hosts),
        launcher=check_option("launcher", one_of(FREEDOMS), options.launcher),
        options=options.source_options,
    )


def place_job(options: PlaceOptions) -> PlaceJob:
    checkpoint = None
    if options.checkpoint is not None:
        checkpoint = Source(options.checkpoint, part_of(options, Reading), options.source_options)
    return part_of(options, PlaceJob, placing=placing_on(options.source, options), checkpoint=checkpoint)
