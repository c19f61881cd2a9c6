"""Writes inert values back as the pickle that they came from."""

import itertools
import pickle
import struct
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from shardflow.checkpoint.values import Global, Record
from shardflow.containers.pickles.unpickling import ORDERED_DICT


@dataclass
class Stream:
    """A list, or a dict with its keys and values in turn, of records that are made and dropped as they are written.

    Nothing else may refer to one of the records, or to its state.
    """

    kind: type[list[Any]] | type[dict[Any, Any]]
    records: Iterable[Record]


def pickle_value(value: Any, protocol: int, persistent_id: Callable[[Any], tuple[Any, ...]]) -> bytes:
    """`persistent_id` describes the storages: every value that is not plain data or a record."""
    writer = _Pickler(persistent_id)
    writer.save(value)
    return pickle.PROTO + bytes([max(protocol, 2)]) + writer.output + pickle.STOP


class _Pickler:
    def __init__(self, persistent_id: Callable[[Any], tuple[Any, ...]]) -> None:
        self.output = bytearray()
        self._persistent_id = persistent_id
        # Each entry is the opcode that fetches a value, and the value, so that no id is reused meanwhile.
        self._memo: dict[Any, tuple[bytes, Any]] = {}
        self._indices = itertools.count()

    def _remember(self, key: Any, value: Any) -> bool:
        """False if the value's own parts led back to it. That inner copy is then the one that stays."""
        if key in self._memo:
            self.output += pickle.POP
            self.save(value)
            return False
        index = struct.pack("<I", next(self._indices))
        self.output += pickle.LONG_BINPUT + index
        self._memo[key] = pickle.LONG_BINGET + index, value
        return True

    def _sized(self, opcode: bytes, data: bytes) -> None:
        self.output += opcode + struct.pack("<I", len(data)) + data

    def save(self, value: Any) -> None:
        if value is None or isinstance(value, (int, float)):
            self._save_scalar(value)
            return
        key = value if isinstance(value, (str, Global)) else id(value)
        if known := self._memo.get(key):
            self.output += known[0]
        elif isinstance(value, (dict, list, Record)):
            self._save_mutable(value)
        elif isinstance(value, Stream):
            self._save_stream(value)
        else:
            self._save_immutable(value)
            self._remember(key, value)

    def _save_scalar(self, value: float | None) -> None:
        if value is None:
            self.output += pickle.NONE
        elif isinstance(value, bool):
            self.output += pickle.NEWTRUE if value else pickle.NEWFALSE
        elif not isinstance(value, int):
            self.output += pickle.BINFLOAT + struct.pack(">d", value)
        elif -(2**31) <= value < 2**31:
            self.output += pickle.BININT + struct.pack("<i", value)
        else:
            data = value.to_bytes(value.bit_length() // 8 + 1, "little", signed=True)
            if len(data) < 256:  # The only long form that torch's `weights_only` loader knows.
                self.output += pickle.LONG1 + bytes([len(data)]) + data
            else:
                self._sized(pickle.LONG4, data)

    def _save_immutable(self, value: Any) -> None:
        if isinstance(value, str):
            self._sized(pickle.BINUNICODE, value.encode("utf-8", "surrogatepass"))
        elif isinstance(value, bytes):
            self._sized(pickle.BINBYTES, value)
        elif isinstance(value, bytearray):
            self.output += pickle.BYTEARRAY8 + struct.pack("<Q", len(value)) + value
        elif isinstance(value, tuple):
            self._save_marked(value, pickle.TUPLE)
        elif isinstance(value, Global):
            self.output += pickle.GLOBAL + f"{value.module}\n{value.name}\n".encode()
        else:
            self.save(self._persistent_id(value))
            self.output += pickle.BINPERSID

    def _save_marked(self, values: Iterable[Any], opcode: bytes) -> None:
        self.output += pickle.MARK
        for value in values:
            self.save(value)
        self.output += opcode

    def _save_mutable(self, value: dict[Any, Any] | list[Any] | Record) -> None:
        """An object is remembered before its content, which may refer back to it."""
        elements: Sequence[Any] = ()
        items: Sequence[tuple[Any, Any]] = ()
        state = None
        if isinstance(value, Record):
            self._construct(value)
            elements, items, state = value.elements, value.items, value.state
        elif isinstance(value, OrderedDict):
            self._construct(Record(ORDERED_DICT))
            items, state = list(value.items()), vars(value) or None
        elif isinstance(value, dict):
            self.output += pickle.EMPTY_DICT
            items = list(value.items())
        else:
            self.output += pickle.EMPTY_LIST
            elements = value
        if not self._remember(id(value), value):
            return
        if elements:
            self._save_marked(elements, pickle.APPENDS)
        if items:
            self._save_marked(itertools.chain.from_iterable(items), pickle.SETITEMS)
        if state is not None:
            self.save(state)
            self.output += pickle.BUILD

    def _save_stream(self, stream: Stream) -> None:
        self.output += pickle.EMPTY_LIST if stream.kind is list else pickle.EMPTY_DICT
        self._remember(id(stream), stream)
        start = len(self.output)
        for record in stream.records:
            self.output += pickle.MARK * (len(self.output) == start)
            self._save_mutable(record)
            del self._memo[id(record)], self._memo[id(record.state)]
        if len(self.output) > start:
            self.output += pickle.APPENDS if stream.kind is list else pickle.SETITEMS

    def _construct(self, record: Record) -> None:
        self.save(record.factory)
        self.save(record.args)
        if record.kwargs is not None:
            self.save(record.kwargs)
            self.output += pickle.NEWOBJ_EX
        else:
            self.output += pickle.NEWOBJ if record.new else pickle.REDUCE
