"""The options of `place` and `relaunch`."""

from collections.abc import Sequence

from shardflow.options.arguments import Address, OptionalAddress, Texts
from shardflow.options.checks import at_least, location, lowercase, one_of, optional, positive, several
from shardflow.options.common import Budgeted, OneOff, Parallel, ToDestination, Writing
from shardflow.options.errors import refusal
from shardflow.options.fields import declaration, group, option, options_of
from shardflow.options.formats import ReadingShapes, ReadingValues, Resuming

_PLACING = "Placing the ranks"
_CLUSTER = "The hosts and their GPUs: a short YAML file, or Paddle's cluster JSON."
_LAUNCHER = "The launcher that must be able to start the job: torchrun, deepspeed, slurm, paddle, any or all."


@group
class Searching:
    """The traffic, and the placements to search. `placement/request.py` checks the hosts, GPUs and launcher."""

    ops: OptionalAddress = option(
        default=None,
        help="Take the traffic from this list of each rank's collectives.",
        check=optional(location),
        metavar="FILE",
        panel=_PLACING,
        names="file",
    )
    traces: OptionalAddress = option(
        default=None,
        help="Take the traffic from these profiler traces.",
        check=optional(location),
        metavar="URL",
        panel=_PLACING,
    )
    volumes: str = option(
        default="ring",
        help="Count a collective's bytes as a ring sends them, or as Paddle does.",
        check=one_of(("ring", "paddle")),
        metavar="ring|paddle",
        panel=_PLACING,
    )
    free_devices: str | int | Sequence[int] | None = option(
        default=None, help="Use only these GPUs, on every host or by host.", metavar="0,1|a:0,1@b:2", panel=_PLACING
    )
    exclude_hosts: Texts = option(
        default=(), help="Leave these hosts out. Repeatable.", check=several, metavar="gpu[03,07-09]", panel=_PLACING
    )
    launcher: str = option(default="any", help=_LAUNCHER, metavar="NAME", panel=_PLACING)
    sequence_length: int | None = option(
        default=None,
        help="The tokens in a sample, for an estimate of the traffic.",
        check=optional(positive),
        panel=_PLACING,
    )
    seed: int = option(default=0, help="The same seed gives the same placement.", check=at_least(0), panel=_PLACING)

    def check_traffic(self) -> None:
        if self.ops is not None and self.traces is not None:
            raise refusal("{ops} and {traces} both describe the traffic. Give one of them.")
        if self.sequence_length is not None and (self.ops is not None or self.traces is not None):
            raise refusal("{sequence_length} is for an estimate from a checkpoint, not for {ops} or {traces}.")


@declaration
class PlaceOptions(OneOff, Writing, Parallel, ToDestination, ReadingShapes, Searching):
    """The options of `place`."""

    source: Address = option(help=_CLUSTER, check=location, metavar="CLUSTER", noun="The cluster file", kw_only=False)
    checkpoint: OptionalAddress = option(
        default=None,
        help="Estimate the traffic from this checkpoint.",
        check=optional(location),
        metavar="SRC",
        panel=_PLACING,
    )

    def check_together(self) -> None:
        if sum(one is not None for one in (self.ops, self.traces, self.checkpoint)) != 1:
            raise refusal("Describe the traffic with exactly one of {ops}, {traces} and {checkpoint}.")
        unused = [name for name in options_of(ReadingShapes) if getattr(self, name)]
        if self.checkpoint is None and unused:
            raise refusal("{this} says how to read {checkpoint}, which is not given.", unused[0])
        self.check_traffic()


@declaration
class RelaunchOptions(OneOff, Writing, Budgeted, ToDestination, ReadingValues, Searching, Resuming):
    """The options of `relaunch`."""

    cluster: Address = option(help=_CLUSTER, check=location, metavar="FILE", noun="The cluster file", names="file")
    global_batch: int | None = option(
        default=None, help="Change the global batch to this many samples.", check=optional(positive)
    )
    profile: OptionalAddress = option(
        default=None,
        help="A report of `shardflow profile`: leave out the hosts that it blames, and use its stage split.",
        check=optional(location),
        metavar="REPORT",
    )
    format: str | None = option(
        default=None, help="The format to write.", check=optional(lowercase), metavar="deepspeed|universal"
    )
    launcher: str = option(default="all", help=_LAUNCHER, metavar="NAME", panel=_PLACING)

    def check_together(self) -> None:
        self.check_stage_boundaries()
        self.check_traffic()
        if self.format not in (None, "deepspeed", "universal"):
            raise refusal("{format} must be deepspeed or universal, since a relaunch prepares a DeepSpeed job.")
