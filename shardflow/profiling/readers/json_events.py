"""The events of a Chrome trace, a chunk at a time.

A chunk is cut after its last event and decoded in one call, which succeeds only if the cut was right. A chunk that
fails is gone through event by event, and mended where it can be.
"""

import re
from collections.abc import Iterator
from typing import Any, TypeVar

import msgspec

from shardflow.profiling.readers.file_chunks import CHUNK_BYTES, MAX_VALUE_BYTES, Damage
from shardflow.profiling.readers.lenient_json import TooDeep, is_shallow, repaired, value_end
from shardflow.profiling.trace import NotATrace, Unreadable
from shardflow.text import MIB

Event = TypeVar("Event")
_INVALID = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)
_KEPT_KEYS = ("distributedInfo", "baseTimeNanoseconds", "host_name", "deviceProperties")
_SPACE = re.compile(rb"\s*")
_SEPARATOR = re.compile(rb"[\s,]*")
_KEY = re.compile(rb'[\s,]*+(?:"([^"]*+)"\s*:\s*+(?=.)|\})', re.DOTALL)
_EVENTS_KEY = re.compile(rb'"traceEvents"\s*:\s*\[')
_BETWEEN_EVENTS = re.compile(rb"\}\s*,\s*(?=\{)")
_CORRELATION = re.compile(rb'"correlation"\s*:\s*[0-9]{1,18}')
_EVENT_START = re.compile(rb'\{[^{}]{0,4096}"ph"\s*:')


class JsonEvents:
    """Streams a trace's events. `header` has the keys before them at once, and the rest once `batches` ends."""

    def __init__(self, chunks: Iterator[bytes], damage: Damage) -> None:
        self.header: dict[str, Any] = {}
        self._chunks, self._damage = chunks, damage
        self._data, self._at = b"", 0
        while self._peek() == b"" and self._read_more():
            pass
        opening = self._peek()
        if opening not in (b"{", b"["):
            raise Unreadable("is not JSON" if opening else "is empty")
        self._at = self._data.index(opening) + 1
        self.is_bare_list = opening == b"["
        if not self.is_bare_list and not self._read_keys():
            if damage.cut_off:
                raise Unreadable("is cut off or damaged before its first event")
            raise NotATrace("is JSON with no list of traceEvents")

    def _peek(self) -> bytes:
        start = _skip(_SPACE, self._data, self._at)
        return self._data[start : start + 1]

    def _read_more(self) -> bool:
        """Read until the unparsed data has at least doubled, so that a long value is scanned only a few times."""
        pieces = [self._data[self._at :]]
        left, added = len(pieces[0]), 0
        if left > MAX_VALUE_BYTES:
            raise Unreadable(f"has an event or a value of more than {MAX_VALUE_BYTES // MIB} MiB, which is the limit")
        for chunk in self._chunks:
            pieces.append(chunk)
            added += len(chunk)
            if added and (added >= left or left + added > MAX_VALUE_BYTES):
                break
        self._data, self._at = b"".join(pieces), 0
        return added > 0

    def _read_keys(self) -> bool:
        """Read the outer object's keys into `header`. Return True on reaching the events, and False at the end."""
        while True:
            match = _KEY.match(self._data, self._at)
            if match and (match[1] is None or match[1] == b"nodes"):  # `nodes` marks a huge execution trace.
                return False
            if match and match[1] == b"traceEvents" and self._data[match.end()] == ord("["):
                self._at = match.end() + 1
                return True
            if match and (end := value_end(self._data, match.end())) is not None:
                key = match[1].decode(errors="replace")
                self.header[key] = self._value(self._data[match.end() : end]) if key in _KEPT_KEYS else None
                self._at = end
            elif events := _EVENTS_KEY.search(self._data, self._at):
                self._damage.repaired += 1
                self._at = events.end()
                return True
            elif not self._read_more():
                self._damage.cut_off = True
                return False

    def _value(self, text: bytes) -> Any:
        value = self._mended(text, msgspec.json.Decoder())
        self._damage.skipped += value is None and text.strip() != b"null"
        return value

    def _mended(self, text: bytes, decoder: msgspec.json.Decoder[Any]) -> Any:
        """Decode the text, with repairs if it needs them. Return None if they do not help."""
        try:
            text.decode()
            return decoder.decode(text)
        except _INVALID:
            pass
        try:
            value = decoder.decode(repaired(text))
        except _INVALID:
            return None
        self._damage.repaired += 1
        return value

    def batches(self, event: type[Event]) -> Iterator[list[Event]]:
        # A time since 1970 has more digits than a float, so untyped numbers with a point are kept as text.
        many = msgspec.json.Decoder(list[event], float_hook=str, strict=False)  # type: ignore[valid-type]
        one = msgspec.json.Decoder(event, float_hook=str, strict=False)
        more, ended = True, False
        while not ended:
            events = self._all_at_once(many)
            if events is None:
                events, ended = self._one_by_one(one, more)
            yield events
            if not more and not ended and not events:
                self._damage.cut_off = True
                return
            more = ended or self._read_more()
        if not self.is_bare_list and self._read_keys():
            yield from self.batches(event)
        for _ in zip(range(2), self._chunks, strict=False):  # A gzip file's checksum comes last.
            pass

    def _all_at_once(self, decoder: msgspec.json.Decoder[list[Event]]) -> list[Event] | None:
        cut = len(self._data)
        for _ in range(100):
            cut = self._data.rfind(b"}", self._at, cut)
            if cut < 0:
                break
            if between := _BETWEEN_EVENTS.match(self._data, cut):
                start = _skip(_SEPARATOR, self._data, self._at)
                text = b"".join((b"[", memoryview(self._data)[start : cut + 1], b"]"))
                try:
                    if not text.isascii():
                        text.decode()
                    events = decoder.decode(text)
                except _INVALID:
                    break
                if len(text) > MAX_VALUE_BYTES or not is_shallow(text):
                    break
                self._at = between.end()
                return events
        return None

    def _one_by_one(self, decoder: msgspec.json.Decoder[Event], more: bool) -> tuple[list[Event], bool]:
        """The events that are whole in the buffer, and whether the list has ended."""
        events: list[Event] = []
        data = self._data
        while (start := _skip(_SEPARATOR, data, self._at)) < len(data):
            if data[start] == ord("]"):
                self._damage.repaired += b"," in data[self._at : start]
                self._at = start + 1
                return events, True
            end = self._event_end(start)
            is_object = data[start] == ord("{")
            event = self._mended(data[start:end], decoder) if is_object and end is not None else None
            if event is None and (is_object or end is None):
                # Unescaped quotes can hide where an event ends, so look for where the next one starts.
                following = _EVENT_START.search(data, start + 1)
                if more and len(data) - start < CHUNK_BYTES and not (following and end):
                    break
                end = following.start() if following else end
                if end is None:
                    break
                event = self._without_arguments(data[start:end], decoder)
            assert end is not None
            events += [] if event is None else [event]
            self._damage.skipped += event is None
            self._at = end
        return events, False

    def _without_arguments(self, text: bytes, decoder: msgspec.json.Decoder[Event]) -> Event | None:
        """Decode an event without its malformed `args`, which come last. Its times are still of use."""
        head, found, arguments = text.partition(b'"args"')
        link = _CORRELATION.search(arguments)
        try:
            event = decoder.decode(repaired(b'%b"args": {%b}}' % (head, link[0] if link else b""))) if found else None
        except _INVALID:
            return None
        self._damage.repaired += event is not None
        return event

    def _event_end(self, start: int) -> int | None:
        if self._data[start] not in b"{[":
            closing = re.compile(rb"[{\]]").search(self._data, start)
            return closing.start() if closing else None
        try:
            return value_end(self._data, start)
        except TooDeep:
            # Events that each lack a closing brace look deep only when taken together.
            following = _EVENT_START.search(self._data, start + 1)
            if not following:
                raise
            return value_end(self._data[start : following.start()], 0)


def _skip(pattern: re.Pattern[bytes], data: bytes, position: int) -> int:
    match = pattern.match(data, position)
    return match.end() if match else position
