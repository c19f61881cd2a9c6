"""The options of the flows that run other flows: `post_training` and `sweep`. And those of `list`."""

from typing import Any

from shardflow.options.arguments import Address, Location, OptionalAddress, Texts
from shardflow.options.checks import duration, location, one_of, optional, positive, several
from shardflow.options.common import BetweenStores, Budgeted, OneOff, Writing
from shardflow.options.errors import refusal
from shardflow.options.fields import Checked, declaration, group, option
from shardflow.options.formats import ReadingValues

CONVERSIONS = ("export", "reshape", "migrate")
#: The flows that a sweep can run on each checkpoint.
SWEPT = (*CONVERSIONS, "post_training")

#: A verb's own options. `True` asks for the step with its defaults.
Section = dict[str, Any] | bool | None
Duration = Checked[float | str, float]

_DESTINATION = "The folder to write: a path or an fsspec URL."


@declaration
class PostTrainingOptions(Writing, Budgeted, BetweenStores, ReadingValues):
    """The options of `post_training`. Each step inherits those that its verb takes."""

    #: The steps that use it check it.
    destination: Location | None = option(default=None, help=_DESTINATION, kw_only=False)
    validate: dict[str, Any] | None = option(default=None, help="The options of the validation, which always runs.")
    export: Section = option(default=None, help="Export the checkpoint, with these options.")
    reshape: Section = option(default=None, help="Reshape the checkpoint, with these options.")
    migrate: Section = option(default=None, help="Copy the checkpoint, with these options.")
    profile: dict[str, Any] | None = option(default=None, help="Analyse the run's traces, with these options.")


@group
class Selecting:
    """Which checkpoints a sweep takes, and how long it waits for one. A config has these under `sweep`."""

    newest: int | None = option(
        default=None, help="Take only this many of each folder's newest whole checkpoints.", check=optional(positive)
    )
    every: int | None = option(
        default=None, help="Take only checkpoints whose step is a multiple of this.", check=optional(positive)
    )
    include: Texts = option(
        default=(), help="Take only checkpoints whose path matches one of these globs.", check=several
    )
    exclude: Texts = option(default=(), help="Skip checkpoints whose path matches one of these globs.", check=several)
    retry_failed: bool = option(default=False, help="Try the checkpoints that failed before, even if unchanged.")
    quiet_period: Duration = option(
        default=0, help="How long a checkpoint must have been unchanged, such as 5m.", check=duration
    )
    side_files: Checked[list[str] | str | None, tuple[str, ...] | None] = option(
        default=None,
        help="Names or globs of files to wait for, in place of those that the framework saves.",
        check=optional(several),
    )
    give_up_after: Duration = option(
        default="1h",
        help="An incomplete checkpoint that has not changed for this long counts as failed.",
        check=duration,
    )
    wait: Duration = option(
        default="5m", help="How long to wait for a requested checkpoint to become whole.", check=duration
    )


@declaration
class SweepOptions(BetweenStores, Selecting):
    """The options of the flow `sweep`."""

    destination: OptionalAddress = option(
        default=None, help=_DESTINATION, check=optional(location), noun="The destination", kw_only=False
    )
    flow: str = option(default="export", help="The flow to run on each checkpoint.", check=one_of(SWEPT))
    flags: dict[str, Any] | None = option(default=None, help="The options of that flow.")
    only: str | None = option(default=None, help="A checkpoint, or a folder of them, to keep to and wait for.")

    def check_together(self) -> None:
        if (self.flags or {}).get("tag") is not None:
            raise refusal("{tag} cannot be given, because a sweep takes every tag.")


@declaration
class ListOptions(OneOff, BetweenStores):
    """The options of `list`."""

    source: Address = option(
        help="A folder with checkpoints at any depth: a path or an fsspec URL.",
        check=location,
        metavar="ROOT",
        noun="The root",
        kw_only=False,
    )
    destination: OptionalAddress = option(
        default=None,
        help="A sweep's destination, to show which checkpoints have a result there.",
        check=optional(location),
        metavar="DST",
    )
