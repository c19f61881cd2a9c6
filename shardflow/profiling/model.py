"""The types that report.json holds. Times are nanoseconds. "Per step" is the mean over all steps of all ranks."""

from dataclasses import dataclass, field
from typing import Literal

#: Keys have been added within version 1. Each has a default, for the reports that lack it.
FORMAT_VERSION = 1
TIMELINE = "timeline.json.gz"


@dataclass(frozen=True)
class Figures:
    """The times and call counts of one step, or of all. `step_ns` is communication + computation - overlap + others."""

    step_ns: int
    communication_ns: int
    computation_ns: int
    overlap_ns: int
    others_ns: int
    cpu_communication_calls: int
    gpu_communication_calls: int
    #: The time during which nothing ran, not even a memory copy.
    idle_ns: int
    #: The part of the communication outside the overlap that was spent waiting for other ranks.
    waiting_ns: int


@dataclass(frozen=True)
class _Numbered:
    step: int


@dataclass(frozen=True)
class Step(Figures, _Numbered):
    pass


@dataclass(frozen=True)
class Memory:
    """The peaks of torch's allocator. On the host, they count only what was allocated while the profiler ran."""

    on_device: bool
    peak_allocated_bytes: int
    peak_reserved_bytes: int | None
    capacity_bytes: int | None


@dataclass(frozen=True)
class MatrixProducts:
    """The operators that multiply matrices, and the time of their kernels."""

    operators: int
    flops: int
    time_ns: int
    tflops_per_s: float


@dataclass(frozen=True)
class RankReport:
    rank: int
    steps: list[Step]
    total: Figures
    files: list[str]
    host: str | None
    #: False if the trace has no kernels. The host's operators then count as computation.
    has_device_events: bool
    #: False if a file is cut off or damaged.
    complete: bool
    #: The longest time for which a step's kernels were still running after the step had ended on the host.
    device_lag_ns: int
    #: How far its clock is ahead of the first rank's. None if no collective connects the two.
    clock_offset_ns: int | None = None
    #: The steps in which device events are missing. Their figures overstate the idle time.
    unreliable_steps: list[int] = field(default_factory=list)
    #: The time of all steps, by what the rank was doing.
    activities_ns: dict[str, int] = field(default_factory=dict)
    device: str | None = None
    memory: Memory | None = None
    matrix_products: MatrixProducts | None = None

    @property
    def reliable_steps(self) -> list[Step]:
        unreliable = set(self.unreliable_steps)
        return [step for step in self.steps if step.step not in unreliable]


@dataclass(frozen=True)
class Episode:
    """One unbroken stretch of lost time, and the names of the host's ranges around it."""

    rank: int
    step: int
    duration_ns: int
    inside: str | None
    after: str | None
    before: str | None


@dataclass(frozen=True, kw_only=True)
class Evidence:
    """What a cause rests on. Times are means over the steps that it names."""

    pattern: Literal["steady", "some_steps", "by_turns", "all_ranks"] = "steady"
    #: What was measured: a key of `activities_ns`, or for a link the type of collective.
    activity: str = ""
    ns_per_step: int = 0
    peers_ns_per_step: int | None = None
    #: Whether too few steps were traced to rule out chance.
    tentative: bool = False
    #: Whether the same work takes longer there, so that the job would gain from leaving the hosts out.
    suspects_hardware: bool = False
    longest: Episode | None = None
    #: The FLOPs of the ranks' matrix products, over those of their peers.
    work_ratio: float | None = None
    bus_bytes_per_s: int | None = None
    peers_bus_bytes_per_s: int | None = None
    stage: int | None = None
    #: Each pipeline stage's computation.
    stage_ns: list[int] | None = None
    #: Where equal stages would start, counted in today's stages: 2.25 is a quarter of the way into stage 2.
    balanced_starts: list[float] | None = None


@dataclass(frozen=True)
class Cause:
    """One reason for lost time. `ranks` and `hosts` are empty where all ranks suffer alike or by turns."""

    cause: str
    ranks: list[int]
    hosts: list[str]
    steps: list[int]
    #: By how much the traced steps together would be shorter without it.
    lost_ns: int
    evidence: Evidence = Evidence()
    share_of_time: float = 0.0
    title: str = ""
    text: str = ""
    remedy: str = ""

    @property
    def blames_hosts(self) -> bool:
        """Whether the next run should leave `hosts` out. One slow GPU in too few steps is not enough for that."""
        return self.cause == "host" or (self.evidence.suspects_hardware and not self.evidence.tentative)


@dataclass(frozen=True)
class Straggler:
    rank: int
    #: How much longer the typical rank of the group waits than this rank does.
    cost_ns_per_step: int
    share_of_step: float
    late_steps: int
    compared_steps: int
    group: list[int]
    extra_computation_ns_per_step: int
    extra_idle_ns_per_step: int


@dataclass(frozen=True)
class Collective:
    """The calls of one type in one group. Counts, bytes and times are sums over the traced ranks."""

    type: str
    group: list[int] | None
    group_inferred: bool
    traced_ranks: int
    count: int
    bytes: int | None
    time_ns: int
    #: The time without waiting. Each call counts for as long as it took on the rank that joined it last.
    transfer_ns: int
    bus_bytes_per_s: int | None
    bus_bytes_per_s_without_waiting: int | None


@dataclass(frozen=True)
class Kernel:
    name: str
    calls: int
    time_ns: int
    ns_per_step: int


@dataclass(frozen=True)
class Shares:
    """A step's time in four parts that add up to it. Transfers are communication and copies outside computation."""

    step_ns: int = 0
    kernels_ns: int = 0
    transfers_ns: int = 0
    waiting_ns: int = 0
    idle_ns: int = 0


@dataclass(frozen=True)
class Change:
    name: str
    before_ns: int
    after_ns: int


@dataclass(frozen=True)
class Comparison:
    """This run beside the baseline, with all times per step. `difference` is this run minus the baseline."""

    report: str
    before: Shares
    difference: Shares
    kernels: list[Change]
    collectives: list[Change]


@dataclass(frozen=True)
class Finding:
    level: Literal["problem", "note", "fine"]
    title: str
    text: str
    remedy: str = ""


@dataclass(frozen=True)
class UnreadableFile:
    path: str
    message: str


@dataclass(frozen=True, kw_only=True)
class Report:
    format_version: int = FORMAT_VERSION
    source: str
    definitions: str
    #: A hash of the files' versions and the options. A run does nothing if the destination has its fingerprint.
    fingerprint: str = ""
    world_size: int = 0
    missing_ranks: list[int] = field(default_factory=list)
    unreadable: list[UnreadableFile] = field(default_factory=list)
    #: Files that turned out to hold other data.
    ignored: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    causes: list[Cause] = field(default_factory=list)
    #: The timeline's file. A report without one was made before causes were looked for.
    timeline: str | None = None
    findings: list[Finding] = field(default_factory=list)
    per_step: Shares = Shares()
    stragglers: list[Straggler] = field(default_factory=list)
    baseline: Comparison | None = None
    ranks: list[RankReport] = field(default_factory=list)
    collectives: list[Collective] = field(default_factory=list)
    kernels: list[Kernel] = field(default_factory=list)

    @property
    def typical_ranks(self) -> list[RankReport]:
        """The ranks that averages are taken over: those with complete traces, or all if there are none."""
        return [rank for rank in self.ranks if rank.complete] or self.ranks

    @property
    def typical_steps(self) -> list[Step]:
        """The steps that averages are taken over: the reliable ones of those ranks, or all if there are none."""
        ranks = self.typical_ranks
        return [step for rank in ranks for step in rank.reliable_steps] or [s for rank in ranks for s in rank.steps]

    @property
    def rank_steps(self) -> int:
        return sum(len(rank.steps) for rank in self.typical_ranks)
