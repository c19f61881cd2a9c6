"""The events of one trace file, in one form for all profilers."""

import enum
import re
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

import numpy as np

from shardflow.profiling.analysis.calls import Detail
from shardflow.profiling.analysis.communication_names import Patterns
from shardflow.profiling.analysis.intervals import Ints, Mask, Spans
from shardflow.profiling.model import Memory
from shardflow.profiling.readers.event_table import Rows, Table

Key = TypeVar("Key", bound=Hashable)
STEP_NAME = re.compile(r"Profiler?Step ?#(\d{1,18})$")
#: The ranges that vLLM and SGLang put around each batch.
SERVER_STEP_NAME = re.compile(r"execute_.*_generation_|step\[[A-Z_]+[ \]]")


class Unreadable(Exception):
    """A file cannot be analysed. The message is the rest of a sentence that starts with the file's name."""


class NotATrace(Unreadable):
    """The file holds other data, such as a config that was saved beside the traces."""


class Role(enum.IntEnum):
    IGNORED = 0
    STEP = enum.auto()
    KERNEL = enum.auto()
    COMMUNICATION_KERNEL = enum.auto()
    #: A device's memcpy or memset.
    COPY = enum.auto()
    #: The runtime call that puts a kernel on a stream.
    LAUNCH = enum.auto()
    #: Computation on the host. It counts when there are no kernels.
    OPERATOR = enum.auto()
    #: A collective that the host carries out itself, as with gloo.
    HOST_CALL = enum.auto()
    #: A collective that the host only hands to the device, as with NCCL.
    DEVICE_CALL = enum.auto()
    #: A collective that runs on the device if the trace has kernels, and on the host if it has none.
    CALL = enum.auto()
    #: torch's `record_param_comms`, which holds sizes and the group.
    CALL_RECORD = enum.auto()
    #: torch's `c10d::` operator, which holds the root or the peer.
    CALL_OPERATOR = enum.auto()
    #: Any other range on the host. VisualDL's answers depend on how they nest.
    RANGE = enum.auto()
    #: A range that the program names, such as the data loader's. It explains lost time, and counts in no figure.
    ANNOTATION = enum.auto()
    #: Like an annotation, but kept only if it is long: a Python function, or a runtime call that blocks.
    LONG_RANGE = enum.auto()
    SERVER_STEP = enum.auto()
    #: A second row for an operator that multiplies matrices. `link` is its id, and `detail` its FLOPs.
    PRODUCT = enum.auto()


#: The roles of the events that figures are made of.
MEASURED = tuple(role for role in Role if role < Role.ANNOTATION)
ON_DEVICE = (Role.KERNEL, Role.COMMUNICATION_KERNEL, Role.COPY)
LONG_RANGE_NS = 100_000


class Numbering(dict[Key, int], Generic[Key]):
    """Gives each new key the next number."""

    def __missing__(self, key: Key) -> int:
        number = self[key] = len(self)
        return number


class Names(dict[str, int]):
    """Numbers the names of one category, and decides each one's role once."""

    def __init__(self, trace: "Trace", category: str, decide: Callable[[str], Role]) -> None:
        self._trace, self._category, self._decide = trace, category, decide

    def __missing__(self, name: str) -> int:
        number = self[name] = self._trace.add_name(name, self._category, self._decide(name))
        return number


class Trace:
    def __init__(self, format: str, patterns: Patterns) -> None:
        self.format = format
        self.patterns = patterns
        self.tables = {role: Table() for role in Role}
        self.names: list[str] = []
        self.categories: list[str] = []
        self.threads: Numbering[Hashable] = Numbering()
        self.details: Numbering[Detail] = Numbering({Detail(): 0})
        self.rank: int | None = None
        self.world_size: int | None = None
        #: The process groups that the rank is in, by name.
        self.groups: dict[str, tuple[int, ...]] = {}
        self.host = ""
        self.process = ""
        #: Add this to a time to get nanoseconds since 1970.
        self.origin_ns = 0
        #: How many events of each role were left out, since they have no usable time.
        self.dropped: Counter[Role] = Counter()
        #: When the profiler stopped, if the trace says so.
        self.recording_end: int | None = None
        self.device = ""
        self.memory: Memory | None = None
        #: How many events were passed over, for each category that the reader does not know.
        self.skipped_categories: Counter[str] = Counter()
        self._roles = np.zeros(1024, np.int64)

    def add_name(self, name: str, category: str, role: Role) -> int:
        number = len(self.names)
        if role is Role.IGNORED and number and self._roles[number - 1] == Role.IGNORED:
            return number - 1
        if number == len(self._roles):
            self._roles = np.tile(self._roles, 2)
        self._roles[number] = role
        self.names.append(name)
        self.categories.append(category)
        return number

    def names_like(self, pattern: re.Pattern[str]) -> Mask:
        """For each name, whether the pattern is found in it."""
        return np.array([bool(pattern.search(name)) for name in self.names], np.bool_)

    def roles_of(self, names: Ints) -> Ints:
        return self._roles[names]

    def add(self, role: Role, rows: Rows) -> None:
        """Add the events. Those that end before they start are only counted: that is how readers mark a bad time."""
        timed = rows.end >= rows.start
        if not timed.all():
            self.dropped[role] += int((~timed).sum())
            rows = rows.only(timed)
        self.tables[role].add(rows)

    @property
    def has_kernels(self) -> bool:
        return bool(self.tables[Role.KERNEL].size or self.tables[Role.COMMUNICATION_KERNEL].size)

    @property
    def size(self) -> int:
        return sum(self.tables[role].size for role in MEASURED)

    def steps(self) -> tuple[list[int], Spans]:
        """The steps' numbers and times, in order. Of two markers for one step, the outer one counts."""
        rows = self.tables[Role.STEP].whole()
        rows = rows.only(np.lexsort((-rows.end, rows.start)))
        numbers = [int(self.names[name].rpartition("#")[2]) for name in rows.name.tolist()]
        ends: dict[int, int] = {}
        kept = []
        for index, number in enumerate(numbers):
            if rows.start[index] >= ends.get(number, rows.start[index]):
                ends[number] = rows.end[index]
                kept.append(index)
        return [numbers[index] for index in kept], rows.spans.only(np.array(kept, np.int64))

    def launches_of(self, links: Ints) -> Rows:
        """The launch of each kernel. Its `link` is -1 where the trace has none."""
        wanted, position = np.unique(links, return_inverse=True)
        found = Rows(*(np.full(len(wanted), -1, np.int64) for _ in Rows._fields))
        for rows in self.tables[Role.LAUNCH].blocks() if len(wanted) else ():
            index = np.minimum(np.searchsorted(wanted, rows.link), len(wanted) - 1)
            hit = (wanted[index] == rows.link) & (rows.link >= 0)
            for column, values in zip(found, rows, strict=True):
                column[index[hit]] = values[hit]
        return found.only(position)
