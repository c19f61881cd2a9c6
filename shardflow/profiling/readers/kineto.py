"""Reads the JSON of torch's profiler (Kineto), from CUDA, ROCm, XPU or the CPU alone."""

import functools
import itertools
import math
import operator
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import msgspec
import numpy as np

from shardflow.profiling.analysis.calls import MAX_RANKS, Detail, element_bytes, numbers_in, tensor_bytes, whole_number
from shardflow.profiling.analysis.communication_names import Patterns, kind_of
from shardflow.profiling.analysis.intervals import Ints, zeros
from shardflow.profiling.model import Memory
from shardflow.profiling.readers import times
from shardflow.profiling.readers.event_table import Rows
from shardflow.profiling.readers.json_events import JsonEvents
from shardflow.profiling.readers.torch_names import PRODUCTS, host_role, kernel_role, runtime_role
from shardflow.profiling.trace import LONG_RANGE_NS, Names, Role, Trace

# These repeat other events, or describe the profiler itself.
_OF_NO_USE = ("gpu_user_annotation", "trace", "overhead", "cuda_sync", "python", "cuda_profiler_range")
_LONG_RANGE_US = LONG_RANGE_NS / 1000
_PYTHON = "python_function"
_NO_ARGUMENTS = msgspec.Raw(b"{}")


class _Event(msgspec.Struct, gc=False):
    ph: str | None = None
    cat: str | None = None
    name: str = ""
    pid: int | str | None = None
    tid: int | str | None = None
    ts: Any = None
    dur: float | None = None
    args: msgspec.Raw = _NO_ARGUMENTS


class _Link(msgspec.Struct, gc=False):
    correlation: int = -1


class _Kernel(_Link, gc=False):
    device: int = 0
    stream: int = -1
    operator: int = msgspec.field(default=0, name="External id")
    old_operator: int = msgspec.field(default=0, name="external id")


class _Product(msgspec.Struct, gc=False):
    id: int = msgspec.field(default=0, name="External id")
    shapes: msgspec.Raw = msgspec.field(default=msgspec.Raw(b"[]"), name="Input Dims")


class _Allocation(msgspec.Struct, gc=False):
    device_type: int = msgspec.field(default=0, name="Device Type")
    device: int = msgspec.field(default=-1, name="Device Id")
    allocated: int = msgspec.field(default=0, name="Total Allocated")
    reserved: int = msgspec.field(default=0, name="Total Reserved")


class _Record(msgspec.Struct, gc=False):
    name: Any = msgspec.field(default=None, name="Collective name")
    dtype: Any = None
    in_elements: Any = msgspec.field(default=None, name="In msg nelems")
    out_elements: Any = msgspec.field(default=None, name="Out msg nelems")
    splits: Any = msgspec.field(default=None, name="In split size")
    group_name: Any = msgspec.field(default=None, name="Process Group Name")
    group_size: Any = msgspec.field(default=None, name="Group size")
    group_ranks: Any = msgspec.field(default=None, name="Process Group Ranks")
    group_start: Any = msgspec.field(default=None, name="Global rank start")
    group_stride: Any = msgspec.field(default=None, name="Global rank stride")
    source: Any = msgspec.field(default=None, name="Src Rank")
    destination: Any = msgspec.field(default=None, name="Dst Rank")


class _Inputs(msgspec.Struct, gc=False):
    shapes: Any = msgspec.field(default=None, name="Input Dims")
    old_shapes: Any = msgspec.field(default=None, name="Input dims")
    types: Any = msgspec.field(default=None, name="Input type")


class _Values(msgspec.Struct, gc=False):
    values: Any = msgspec.field(default=None, name="Concrete Inputs")


# Only what a role needs is decoded. The rest holds serial numbers, which would make every call look new.
_Arguments = _Record | _Inputs | _Values
_ARGUMENTS: dict[Role, type[_Arguments]] = {
    Role.COMMUNICATION_KERNEL: _Record,
    Role.CALL_RECORD: _Record,
    Role.HOST_CALL: _Inputs,
    Role.DEVICE_CALL: _Inputs,
    Role.CALL_OPERATOR: _Values,
}


def read_kineto(events: JsonEvents, patterns: Patterns) -> Trace:
    reader = _Reader(Trace("kineto", patterns))
    for batch in events.batches(_Event):
        reader.add(batch)
    _read_header(events.header, reader.trace)
    reader.describe_device(events.header.get("deviceProperties"))
    return reader.trace


class _Reader:
    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self._names: dict[str | None, Names | None] = {}
        self._details: dict[bytes, int] = {}
        self._device: int | None = None
        #: The most that was allocated and reserved, by whether the memory is a device's, and by the device.
        self._peaks: dict[tuple[bool, int], tuple[int, int]] = {}

    def _decider(self, category: str) -> Callable[[str], Role] | None:
        """A function that gives a name its role in this category. Categories had other names before torch 1.12."""
        patterns = self.trace.patterns
        if category in ("cpu_op", "user_annotation", "operator"):
            return functools.partial(host_role, patterns, category == "user_annotation")
        if category == "kernel":
            return functools.partial(kernel_role, patterns)
        if category.endswith(("runtime", "_driver")):
            return runtime_role
        if category.endswith(("memcpy", "memset")):
            return lambda name: Role.COPY
        return (lambda name: Role.LONG_RANGE) if category == _PYTHON else None

    def add(self, batch: list[_Event]) -> None:
        by_category, allocations = defaultdict(list), []
        for event in batch:
            if event.ph == "X":
                by_category[event.cat].append(event)
            elif event.name == "[memory]":
                allocations.append(event)
        self._add_allocations(allocations)
        if recordings := by_category.get("Trace"):
            start = times.moments([event.ts for event in recordings])
            end = int(times.ends(start, [event.dur for event in recordings]).max())
            self.trace.recording_end = max(end, self.trace.recording_end or 0)
        for category, events in by_category.items():
            if category not in self._names:
                decide = self._decider((category or "").lower())
                self._names[category] = Names(self.trace, category or "", decide) if decide else None
            if (names := self._names[category]) is None:
                if category and category.lower() not in _OF_NO_USE:
                    self.trace.skipped_categories[category] += len(events)
                continue
            if category == _PYTHON:
                events = [event for event in events if (event.dur or 0) >= _LONG_RANGE_US]
            numbers = _numbered(names, "name", events)
            roles = self.trace.roles_of(numbers)
            for role in map(Role, np.flatnonzero(np.bincount(roles)).tolist()):
                if role is Role.IGNORED:
                    continue
                chosen = roles == role
                mine = list(itertools.compress(events, chosen.tobytes()))
                if role is Role.LONG_RANGE:
                    chosen[chosen.copy()] = is_long = [(event.dur or 0) >= _LONG_RANGE_US for event in mine]
                    mine = list(itertools.compress(mine, is_long))
                if mine:
                    rows = self._rows(role, mine, numbers[chosen])
                    self.trace.add(role, rows)
                    if role is Role.OPERATOR:
                        self._add_products(mine, rows, [names[name] for name in PRODUCTS if name in names])

    def _rows(self, role: Role, events: list[_Event], names: Ints) -> Rows:
        trace, nothing = self.trace, zeros(len(events))
        if role in (Role.STEP, Role.LAUNCH, Role.OPERATOR) and not trace.process:
            trace.process = str(events[0].pid)
        start = times.moments([event.ts for event in events])
        threads, links, details = nothing, nothing, nothing
        if role in (Role.KERNEL, Role.COMMUNICATION_KERNEL):
            kernels = _arguments(events, _Kernel)
            self._device = kernels[0].device if self._device is None else self._device
            links = _ids([one.correlation for one in kernels])
            threads = _ids([-1 if one.stream < 0 else one.stream << 8 | one.device & 255 for one in kernels])
            details = _ids([one.operator or one.old_operator for one in kernels])
        elif role is not Role.COPY:
            threads = _numbered(trace.threads, "tid", events)
        if role is Role.LAUNCH:
            links = _ids([link.correlation for link in _arguments(events, _Link)])
        if shape := _ARGUMENTS.get(role):
            given, empty = _arguments(events, shape), shape()
            details = np.array([0 if one == empty else self._detail(one) for one in given], np.int64)
        return Rows(start, times.ends(start, [event.dur for event in events]), names, threads, links, details)

    def _add_products(self, events: list[_Event], operators: Rows, names: list[int]) -> None:
        chosen = np.flatnonzero(np.isin(operators.name, names) & (operators.end >= operators.start))
        if len(chosen):
            rows, given = operators.only(chosen), _arguments([events[index] for index in chosen.tolist()], _Product)
            firsts = [PRODUCTS[self.trace.names[name]] for name in rows.name.tolist()]
            flops = _ids([_flops(bytes(one.shapes), first) for one, first in zip(given, firsts, strict=True)])
            rows = rows._replace(link=_ids([one.id for one in given]), detail=flops)
            self.trace.add(Role.PRODUCT, rows.only(flops > 0))

    def _add_allocations(self, events: list[_Event]) -> None:
        found = _arguments(events, _Allocation)
        for device in {one.device for one in found}:
            sizes = [one for one in found if one.device == device]
            key = sizes[0].device_type != 0, device
            allocated, reserved = self._peaks.get(key, (0, 0))
            peak = max(allocated, *[one.allocated for one in sizes]), max(reserved, *[one.reserved for one in sizes])
            if any(peak):  # Old versions of torch record no totals.
                self._peaks[key] = peak

    def describe_device(self, properties: Any) -> None:
        """Set the trace's device and its peak memory. Without a device's allocations, those of the host are taken."""
        listed = [one for one in properties if isinstance(one, dict)] if isinstance(properties, list) else []

        def described(device: int | None) -> dict[str, Any]:
            return next((one for one in listed if one.get("id") == device), listed[0] if listed else {})

        if self._device is not None:
            self.trace.device = str(described(self._device).get("name") or "")
        if self._peaks:
            on_device, device = fullest = max(self._peaks, key=lambda key: (key[0], self._peaks[key]))
            capacity = whole_number(described(device).get("totalGlobalMem")) if on_device else None
            allocated, reserved = (min(size, 1 << 62) for size in self._peaks[fullest])
            if on_device or not self.trace.has_kernels:
                self.trace.memory = Memory(on_device, allocated, reserved or None, capacity or None)

    def _detail(self, given: _Arguments) -> int:
        key = msgspec.json.encode(given)
        if key not in self._details:
            self._details[key] = self.trace.details[_detail(given)]
        return self._details[key]


def _numbered(numbering: Mapping[Any, int], field: str, events: list[_Event]) -> Ints:
    return np.fromiter(map(numbering.__getitem__, map(operator.attrgetter(field), events)), np.int64, len(events))


def _ids(found: list[int]) -> Ints:
    try:
        ids = np.fromiter(found, np.int64, len(found))
    except OverflowError:
        return zeros(len(found)) - 1
    return np.where((ids >= 0) & (ids < 1 << 62), ids, -1)


@functools.lru_cache(maxsize=4096)
def _flops(shapes: bytes, first: int) -> int:
    """The operations in a product of the inputs `first` and `first + 1`, or 0 if `shapes` does not describe one."""
    try:
        left, right = msgspec.convert(msgspec.json.decode(shapes)[first : first + 2], tuple[list[int], list[int]])
    except (msgspec.DecodeError, TypeError, KeyError):
        return 0
    is_product = len(left) == len(right) >= 2 and left[-1] == right[-2]
    return whole_number(2 * math.prod(left) * right[-1], 1 << 54) or 0 if is_product else 0


def _arguments(events: Sequence[_Event], shape: type[Any]) -> list[Any]:
    try:
        return msgspec.json.decode(b"[%b]" % b",".join([event.args for event in events]), type=list[shape])  # type: ignore[valid-type]
    except msgspec.DecodeError:
        return [_one(event.args, shape) for event in events]


def _one(arguments: msgspec.Raw, shape: type[Any]) -> Any:
    try:
        return msgspec.json.decode(arguments, type=shape, strict=False)
    except msgspec.DecodeError:
        return shape()


def _detail(given: _Arguments) -> Detail:
    if isinstance(given, _Values):
        # The root or peer is the first number among the arguments.
        values = map(whole_number, given.values if isinstance(given.values, list) else ())
        return Detail(peer_index=next((value for value in values if value is not None), None))
    if isinstance(given, _Inputs):
        shapes, types = given.shapes or given.old_shapes, given.types
        if isinstance(shapes, list) and isinstance(types, list) and ("" in types or "Scalar" in types):
            # A custom collective's operator also lists its settings, and perhaps its output.
            first = next((index for index, dtype in enumerate(types) if dtype not in ("", "Scalar")), 0)
            shapes, types = shapes[first : first + 1], types[first : first + 1]
        return Detail(in_bytes=tensor_bytes(shapes, types))
    if not isinstance(given.name, str):
        return Detail()
    size, splits = element_bytes(given.dtype), str(given.splits or "")

    def in_bytes(elements: Any) -> int | None:
        count = whole_number(elements, 1 << 56)
        return None if count is None or size is None else count * size

    return Detail(
        name=given.name,
        in_bytes=in_bytes(given.in_elements),
        out_bytes=in_bytes(given.out_elements),
        split_bytes=_split_bytes(splits, in_bytes(given.in_elements)),
        group_name=None if given.group_name is None else str(given.group_name),
        group_size=whole_number(given.group_size, MAX_RANKS + 1),
        group_text=None if given.group_ranks is None else str(given.group_ranks),
        group_start=whole_number(given.group_start),
        group_stride=whole_number(given.group_stride),
        peer=whole_number(given.source if kind_of(given.name) == "recv" else given.destination, MAX_RANKS),
    )


def _split_bytes(text: str, total: int | None) -> tuple[int, ...] | None:
    """The bytes that an all-to-all sends to each rank. torch records them as counts of rows."""
    rows = numbers_in(text)
    return tuple(total * count // sum(rows) for count in rows) if total and any(rows) and "..." not in text else None


def _read_header(header: dict[str, Any], trace: Trace) -> None:
    trace.origin_ns = whole_number(header.get("baseTimeNanoseconds")) or 0
    trace.host = str(header.get("host_name") or "")
    info = header.get("distributedInfo")
    if not isinstance(info, dict):
        return
    trace.rank = whole_number(info.get("rank"), MAX_RANKS)
    trace.world_size = whole_number(info.get("world_size"), MAX_RANKS + 1) or None
    configured = info.get("pg_config")
    for index, group in enumerate(configured if isinstance(configured, list) else ()):
        if isinstance(group, dict):
            listed = str(group.get("ranks"))
            ranks = () if "..." in listed else numbers_in(listed)
            if not ranks and trace.world_size and group.get("pg_size") == trace.world_size:
                ranks = tuple(range(trace.world_size))
            if ranks:
                trace.groups[str(group.get("pg_name", index))] = ranks
