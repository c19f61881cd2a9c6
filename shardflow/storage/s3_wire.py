"""Sends requests that s3fs's client has signed, on the calling thread.

The client does all its work on one event loop, which keeps TLS to one core and copies each byte several times.
So the two requests that carry tensor data are only prepared by it, and go out through botocore's blocking session.
"""

import http.client
import os
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import Any

import botocore.exceptions
import botocore.parsers
import botocore.utils
from botocore.httpsession import URLLib3Session

_only_signing = ContextVar("only_signing", default=False)


class _Signed(Exception):
    def __init__(self, request: Any) -> None:
        self.request = request


def _hold_back(request: Any, **_: Any) -> None:
    if _only_signing.get():
        raise _Signed(request)


async def signed(client: Any, send: Callable[[], Awaitable[Any]]) -> Any:
    """The request that `send` would make through this client."""
    client.meta.events.register("before-send.s3", _hold_back, unique_id="shardflow-hold-back")
    token = _only_signing.set(True)
    try:
        await send()
    except _Signed as held:
        return held.request
    finally:
        _only_signing.reset(token)
    raise RuntimeError("this release of aiobotocore sent a request that was only to be signed")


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
        reply = self._session.send(request)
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
