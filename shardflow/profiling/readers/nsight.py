"""Reads the SQLite export of Nsight Systems. Each GPU that a process ran kernels on becomes one trace."""

import contextlib
import functools
import re
import sqlite3
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from shardflow.profiling.analysis.calls import whole_number
from shardflow.profiling.analysis.communication_names import Patterns
from shardflow.profiling.analysis.intervals import zeros
from shardflow.profiling.readers.event_table import FOREVER, Rows
from shardflow.profiling.readers.torch_names import host_role, kernel_role, runtime_role
from shardflow.profiling.trace import LONG_RANGE_NS, ON_DEVICE, Names, NotATrace, Role, Trace, Unreadable

_KERNELS, _GRAPHS = "CUPTI_ACTIVITY_KIND_KERNEL", "CUPTI_ACTIVITY_KIND_GRAPH_TRACE"
_ROWS_AT_ONCE = 50_000
# A global thread id is the global process id, with the thread in its last 24 bits.
_THREAD_BITS = 24
# What torch's emit_nvtx adds to an operator's name.
_SERIAL_NUMBERS = re.compile(r", (seq|op_id|sizes) = .*", re.DOTALL)
_NUMBERED_STEP = re.compile(r"(?:train(?:ing)?[ _])?(?:step|iter|iteration)[ _#:=]*([0-9]{1,18})", re.IGNORECASE)


def read_nsight(chunks: Iterator[bytes], patterns: Patterns) -> list[Trace]:
    """SQLite needs a local file, so the data is first copied to a temporary one."""
    try:
        with tempfile.NamedTemporaryFile(suffix=".sqlite") as file:
            file.writelines(chunks)
            file.flush()
            with contextlib.closing(sqlite3.connect(file.name)) as database:
                database.text_factory = lambda data: data.decode(errors="replace")
                return _Export(database, patterns).traces()
    except (sqlite3.Error, TypeError, ValueError) as error:
        raise Unreadable(f"is damaged ({error}): export it again with `nsys export --type sqlite`") from None
    except OSError as error:
        raise Unreadable(f"could not be copied to a temporary file ({error}): set TMPDIR to a larger disk") from None


class _Export:
    def __init__(self, database: sqlite3.Connection, patterns: Patterns) -> None:
        self._database, self._patterns = database, patterns
        self._tables = {name for (name,) in database.execute("SELECT name FROM sqlite_master WHERE type = 'table'")}

    def _value(self, table: str, column: str, condition: str = "1", *values: Any) -> Any:
        query = f"SELECT {column} FROM {table} WHERE {condition}"
        row = self._database.execute(query, values).fetchone() if table in self._tables else None
        return row and row[0]

    def traces(self) -> list[Trace]:
        if "StringIds" not in self._tables:
            raise NotATrace("is an SQLite database, but no export of Nsight Systems")
        found = {
            pair
            for table in self._tables & {_KERNELS, _GRAPHS}
            for pair in self._database.execute(f"SELECT DISTINCT deviceId, globalPid FROM {table}")
        }
        if not found:
            raise Unreadable("holds no CUDA kernels: record with `nsys profile --trace cuda,nvtx`")
        return [self._trace(int(device), int(process)) for device, process in sorted(found)]

    def _trace(self, device: int, process: int) -> Trace:
        trace = Trace("nsight", self._patterns)
        trace.process = str(process >> _THREAD_BITS & (1 << _THREAD_BITS) - 1)
        trace.origin_ns = whole_number(self._value("TARGET_INFO_SESSION_START_TIME", "utcEpochNs")) or 0
        trace.host = str(self._value("TARGET_INFO_SYSTEM_ENV", "value", "name = 'Hostname'") or "")
        trace.device = str(self._value("TARGET_INFO_GPU", "name", "id = ?", device) or "")

        def add(table: str, columns: str, condition: str, decide: Callable[[str], Role]) -> None:
            if table in self._tables:
                cursor = self._database.execute(f"SELECT start, end, {columns} FROM {table} WHERE {condition}")
                _add(trace, cursor, Names(trace, table, decide), is_nvtx=table == "NVTX_EVENTS")

        def text(column: str) -> str:
            return f"(SELECT value FROM StringIds WHERE id = {column})"

        on_device, ids = f"globalPid = {process} AND deviceId = {device}", "streamId, coalesce(correlationId, -1)"
        add(_KERNELS, f"{text('shortName')}, {ids}", on_device, functools.partial(kernel_role, self._patterns))
        add(_GRAPHS, f"'CUDA graph', {ids}", on_device, lambda name: Role.KERNEL)
        for table in ("CUPTI_ACTIVITY_KIND_MEMCPY", "CUPTI_ACTIVITY_KIND_MEMSET"):
            add(table, f"'copy', {ids}", on_device, lambda name: Role.COPY)
        on_host = f"end IS NOT NULL AND globalTid >> {_THREAD_BITS} = {process >> _THREAD_BITS}"
        ours = "".join(
            f" AND correlationId NOT IN (SELECT correlationId FROM {table} WHERE globalPid = {process}"
            f" AND deviceId != {device} AND correlationId IS NOT NULL)"
            for table in self._tables & {_KERNELS, _GRAPHS}
        )
        columns = f"{text('nameId')}, globalTid, coalesce(correlationId, -1)"
        add("CUPTI_ACTIVITY_KIND_RUNTIME", columns, on_host + ours, runtime_role)
        columns = f"coalesce(text, {text('textId')}), globalTid, -1"
        add("NVTX_EVENTS", columns, on_host, functools.partial(host_role, self._patterns, True))
        return trace


def _add(trace: Trace, cursor: sqlite3.Cursor, names: Names, is_nvtx: bool) -> None:
    while batch := cursor.fetchmany(_ROWS_AT_ONCE):
        start, end, texts, threads, links = zip(*batch, strict=True)
        numbers = [names[_as_torch_names_it(str(text)) if is_nvtx else str(text)] for text in texts]
        columns = (np.array(column, np.int64) for column in (start, end, numbers, threads, links))
        rows = Rows._make([*columns, zeros(len(batch))])
        rows.end[(np.abs(rows.start) > FOREVER // 2) | (rows.end > FOREVER // 2)] = -FOREVER
        roles = trace.roles_of(rows.name)
        for role in map(Role, np.flatnonzero(np.bincount(roles)).tolist()):
            mine = rows.only(roles == role)
            if role not in ON_DEVICE:
                mine.thread[:] &= (1 << _THREAD_BITS) - 1
            if role is Role.LONG_RANGE:
                mine = mine.only(mine.end - mine.start >= LONG_RANGE_NS)
            if role is not Role.IGNORED:
                trace.add(role, mine)


def _as_torch_names_it(text: str) -> str:
    step = _NUMBERED_STEP.fullmatch(text)
    return f"ProfilerStep#{step[1]}" if step else _SERIAL_NUMBERS.sub("", text)
