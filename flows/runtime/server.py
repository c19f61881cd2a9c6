"""Reaching a Prefect API: the configured one, or else an embedded server on loopback."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

import httpx
from prefect import get_client, settings
from prefect.context import SettingsContext, get_settings_context

from shardflow.errors import ShardflowError

# The embedded server migrates a new database on its first start, which outlasts Prefect's 20 s on a busy machine.
_STARTUP_TIMEOUT_S = 180
_ANSWER_TIMEOUT_S = 20


@contextlib.contextmanager
def connected() -> Iterator[None]:
    current = settings.get_current_settings()
    if current.api.url:
        check_reachable()
        try:
            yield
        except httpx.HTTPError as failure:
            raise _unreachable(failure) from None
        return
    timeout = max(current.server.ephemeral.startup_timeout_seconds, _STARTUP_TIMEOUT_S)
    embedded: dict[Any, Any] = {
        settings.PREFECT_SERVER_EPHEMERAL_ENABLED: True,
        settings.PREFECT_SERVER_EPHEMERAL_STARTUP_TIMEOUT_SECONDS: timeout,
    }
    with settings.temporary_settings(embedded):
        try:
            url = str(get_client(sync_client=True).api_url).rstrip("/")
        except RuntimeError as error:
            raise ShardflowError(
                f"The embedded Prefect server did not start: {error}\nCheck the database in {current.home}."
            ) from None
    # With its address set, a Dask worker uses this server, and does not start one of its own.
    with settings.temporary_settings({settings.PREFECT_API_URL: url}):
        yield


def is_overloaded(error: BaseException | None) -> bool:
    """Whether the server put a request off even after the client's retries, as it does while SQLite is locked."""
    if isinstance(error, httpx.HTTPStatusError):
        return error.response.status_code in (429, 503)
    return isinstance(error, httpx.ReadTimeout) or (error is not None and is_overloaded(error.__cause__))


def check_reachable() -> None:
    """Health alone is not enough: a server answers that without a password, and so do other programs."""
    current = settings.get_current_settings()  # Copied by hand, since `temporary_settings` takes 0.2 s.
    at_once = current.model_copy(update={"client": current.client.model_copy(update={"max_retries": 0})})
    try:
        with SettingsContext(profile=get_settings_context().profile, settings=at_once):
            client = get_client(sync_client=True, httpx_settings={"timeout": _ANSWER_TIMEOUT_S})
            with contextlib.closing(client._client):
                int(client.request("POST", "/flows/count", json={}).text)
    except (httpx.HTTPError, httpx.InvalidURL, ValueError) as failure:
        raise _unreachable(failure) from None


def _unreachable(failure: Exception) -> ShardflowError:
    address = re.sub(r"://[^/]*@", "://", str(settings.get_current_settings().api.url))
    cause = "the answer is not Prefect's" if isinstance(failure, ValueError) else type(failure).__name__
    advice = "Start the server, or correct PREFECT_API_URL, which usually ends in /api, or unset it."
    if isinstance(failure, httpx.HTTPStatusError):
        cause = f"HTTP {failure.response.status_code}"
        if failure.response.status_code in (401, 403):
            advice = "Set PREFECT_API_AUTH_STRING, or PREFECT_API_KEY for Prefect Cloud."
        elif failure.response.is_server_error:
            advice = "Look at the server's log, and run the command again."
    return ShardflowError(f"Cannot reach the Prefect API at {address} ({cause}).\n{advice}")
