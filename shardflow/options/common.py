"""The groups of options that say where a verb reads and writes, and how it runs."""

from typing import Any

from shardflow.options import checks, defaults
from shardflow.options.arguments import Address, Keywords, Size
from shardflow.options.errors import refusal
from shardflow.options.fields import Checked, Options, group, option
from shardflow.options.formats import READING

RUNNING = "Running"


@group
class FromSource(Options):
    """A verb that reads `source`. One whose source is not a checkpoint declares that field again."""

    source: Address = option(
        help="A checkpoint's root or tag folder: a path or an fsspec URL.",
        check=checks.location,
        metavar="SRC",
        noun="The source",
        kw_only=False,
    )
    source_options: Keywords = option(
        default=None,
        help="An fsspec option for the source's store.",
        check=checks.mapping,
        metavar="K=V",
        panel=READING,
    )


@group
class BetweenStores(FromSource):
    """A verb that reaches a second store."""

    destination_options: Keywords = option(
        default=None,
        help="An fsspec option for the destination's store.",
        check=checks.mapping,
        metavar="K=V",
        panel=RUNNING,
    )


@group
class Writing(Options):
    """A verb that writes files."""

    dry_run: bool = option(default=False, help="Show the plan, and write nothing.", panel=RUNNING)
    bandwidth: Checked[int | str | None, int | None] = option(
        default=None,
        help="In a dry run, estimate the time at this rate, such as 10Gbit/s or 500MB/s.",
        check=checks.optional(checks.rate),
        metavar="RATE",
        panel=RUNNING,
    )
    overwrite: bool = option(default=False, help="Replace the result that DST holds.", panel=RUNNING)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.bandwidth is not None and not self.dry_run:
            raise refusal("{bandwidth} does not limit a run. It is for the estimate of {dry_run}, which is not given.")


@group
class ToDestination(BetweenStores):
    """A verb that needs a `destination`."""

    destination: Address = option(
        help="The folder to write: a path or an fsspec URL.",
        check=checks.location,
        metavar="DST",
        noun="The destination",
        kw_only=False,
    )


@group
class Parallel:
    """A verb that does several things at once."""

    workers: int = option(
        default=defaults.WORKERS, help="How many parts of the job run at once.", check=checks.positive, panel=RUNNING
    )


def _memory() -> Any:
    return option(
        default=defaults.MEMORY,
        help="The most tensor data to hold at once.",
        check=checks.size,
        metavar="SIZE",
        panel=RUNNING,
    )


@group
class Budgeted(Parallel):
    """A verb that holds tensor data."""

    memory: Size = _memory()


@group
class Computing:
    """A verb that only reads tensors and computes with them, and so can keep every core busy."""

    workers: int | None = option(
        default=None,
        help="Threads to read and compute in. The default is one for each core.",
        check=checks.optional(checks.positive),
        panel=RUNNING,
    )
    memory: Size = _memory()


@group
class OneOff:
    """A verb that runs either directly or as a flow. The flow itself and its configs do not take this option."""

    prefect: bool | None = option(
        default=None, help="Run as a Prefect flow. This is the default if a Prefect API is configured.", panel=RUNNING
    )
