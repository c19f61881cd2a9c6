"""Changes to an S3 object that apply only while it is in the state that the caller saw.

Creating a file or completing an upload sends `If-None-Match: *`. Replacing or removing one sends `If-Match`. MinIO of
January 2025 enforces the first, enforces the second for a replacement unless the key is gone, and ignores it for a
removal. If a service refuses a condition, the request is sent again without it.
"""

from collections.abc import Callable
from typing import TypeVar

from shardflow.storage.base import Entry
from shardflow.storage.s3_client import Refused

Value = TypeVar("Value")

_UNSUPPORTED = {"NotImplemented", "NotSupported", "UnsupportedHeader", "InvalidArgument", "InvalidRequest"}


class Unmet(Exception):
    """The path is not in the expected state. `found` is what it holds."""

    def __init__(self, found: Entry | None) -> None:
        super().__init__()
        self.found = found


class Condition:
    """One change to a path that is expected to hold `seen`, or nothing if that is None.

    Some services ignore a condition without saying so, and If-Match cannot tell two writes of equal bytes apart.
    So each try also looks at the path first.
    """

    def __init__(self, seen: Entry | None, look: Callable[[], Entry | None], guard: Callable[[], None]) -> None:
        self._seen, self._look, self._guard = seen, look, guard
        #: What a try adds to its request.
        self.fields = {"IfNoneMatch": "*"} if seen is None else {"IfMatch": f'"{seen.version}"'}
        self._unrefused_tries = 0

    @property
    def may_have_worked(self) -> bool:
        """Whether a try ended with no final answer, so that the path may hold what this change put there."""
        return self._unrefused_tries > 0

    def send(self, retried: Callable[[Callable[[], Value]], Value], request: Callable[[], Value]) -> Value:
        """`request` is one try, which calls the guard again."""
        sent = False

        def attempt() -> Value:
            nonlocal sent
            sent = False
            self._guard()
            found = self._look()
            if not (found.is_same(self._seen) if found and self._seen else found is self._seen):
                raise Unmet(found)
            sent = True
            self._unrefused_tries += 1
            return request()

        try:
            return retried(attempt)
        except Refused:
            self._unrefused_tries -= sent
            raise

    def apply(self, operation: str, change: Callable[[], Value], lacking: set[str]) -> Value:
        """Run `change`, which calls `send`. `lacking` names the conditions that the service has refused so far."""
        name = " ".join([operation, *self.fields])
        if name in lacking:
            self.fields = {}
        try:
            return change()
        except Refused as refusal:
            if refusal.status == 412 or (refusal.status == 404 and self._seen):
                self._guard()
                raise Unmet(self._look()) from None
            if not self.fields or not (refusal.status == 501 or refusal.code in _UNSUPPORTED):
                raise
        self.fields = {}
        result = change()
        lacking.add(name)
        return result
