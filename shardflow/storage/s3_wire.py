"""Sends requests that s3fs's client has signed, on the calling thread.

The client does all its work on one event loop, which keeps TLS to one core and copies each byte several times.
It also repeats a PUT or a DELETE by itself when a connection closes. So those, and reads of data, are only prepared
by it, and go out through botocore's blocking session.
"""

import http.client
import io
import os
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import Any

import botocore.exceptions
import botocore.parsers
import botocore.utils
from botocore.httpsession import URLLib3Session

#: The event whose request is to be held back, and the list that takes the request.
_held: ContextVar[tuple[str, list[Any]] | None] = ContextVar("held", default=None)


class _HeldBack(Exception):
    """It does not carry the request, whose text shows the signature and the session's token."""


def hold_back(request: Any, event_name: str, **_: Any) -> None:
    """`signed` needs this as a handler of the client's `before-send.s3` event."""
    if (held := _held.get()) and held[0] == event_name:
        held[1].append(request)
        raise _HeldBack


async def signed(client: Any, operation: str, send: Callable[[], Awaitable[Any]]) -> Any:
    """The request for `operation` that `send` would make through this client.

    Other requests go out as usual, since signing for a directory bucket can take a CreateSession.
    """
    held: list[Any] = []
    token = _held.set((f"before-send.s3.{client.meta.method_to_api_mapping[operation]}", held))
    try:
        await send()
    except _HeldBack:
        return held[0]
    finally:
        _held.reset(token)
    raise RuntimeError("this release of aiobotocore sent a request that was only to be signed")


class Body(io.RawIOBase):
    """Bytes as a file, for signing: botocore takes no memoryview."""

    def __init__(self, data: memoryview) -> None:
        self._data, self._position = data, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def read(self, size: int | None = -1, /) -> bytes:
        chunk = bytes(self._data[self._position :][: None if size is None or size < 0 else size])
        self._position += len(chunk)
        return chunk

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        self._position = offset + (0, self._position, len(self._data))[whence]
        return self._position

    def close(self) -> None:
        self._data = memoryview(b"")
        super().close()


class Wire:
    """Connections with a client's timeouts, proxies and certificates."""

    def __init__(self, settings: Any, verify: str | bool | None) -> None:
        config = settings.config
        self._session = URLLib3Session(
            verify=os.environ.get("REQUESTS_CA_BUNDLE", True) if verify is None else verify,
            proxies=config.proxies or botocore.utils.get_environ_proxies(settings.endpoint_url),
            proxies_config=config.proxies_config,
            timeout=(config.connect_timeout, config.read_timeout),
            max_pool_connections=config.max_pool_connections,
            client_cert=config.client_cert,
        )

    def send(self, request: Any, body: memoryview | None = None) -> Any:
        """Raises the ClientError that the client would have. The body of a reply to GET is still to be read."""
        if body is not None:
            request.body = body
            request.headers.pop("Expect", None)  # Waiting for leave to send costs a round trip.
        try:
            reply = self._session.send(request)
        finally:
            request.body = None  # The request is in a reference cycle, and would keep the caller's buffer alive.
        if reply.status_code >= 300:
            answer = {"status_code": reply.status_code, "headers": reply.headers, "body": reply.content}
            parsed = botocore.parsers.create_parser("rest-xml").parse(answer, None)
            raise botocore.exceptions.ClientError(parsed, request.method)
        return reply


def fill(buffer: memoryview, reply: Any) -> None:
    """urllib3's own `readinto` reads into a new buffer and copies that, so the response beneath it is asked."""
    body, filled = getattr(reply.raw, "_fp", reply.raw), 0
    try:
        while filled < len(buffer) and (size := body.readinto(buffer[filled:])):
            filled += size
    except (OSError, http.client.HTTPException) as error:
        raise ConnectionError(f"the reply broke off ({error})") from None
    if filled < len(buffer):
        raise ConnectionError("the reply was cut short")
    reply.raw.release_conn()
