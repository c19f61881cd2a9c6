"""Reaching a Prefect API: the configured one, or else an embedded server on loopback."""

import contextlib
import logging
import re
from collections.abc import Iterator
from typing import Any

from prefect import get_client, settings

from shardflow.errors import ShardflowError

# The embedded server migrates a new database on its first start, which outlasts Prefect's 20 s on a busy machine.
_STARTUP_TIMEOUT_S = 180
_RUN_LOGGERS = ("prefect.flow_runs", "prefect.task_runs", "prefect.engine")


class _WithoutTraceback(logging.Filter):
    """An expected error is logged as its message, as on the command line."""

    def filter(self, record: logging.LogRecord) -> bool:
        if record.exc_info and isinstance(record.exc_info[1], ShardflowError):
            record.exc_info = record.exc_text = None
        return True


@contextlib.contextmanager
def connected() -> Iterator[None]:
    current = settings.get_current_settings()
    timeout = max(current.server.ephemeral.startup_timeout_seconds, _STARTUP_TIMEOUT_S)
    embedded: dict[Any, Any] = {
        settings.PREFECT_SERVER_EPHEMERAL_ENABLED: True,
        settings.PREFECT_SERVER_EPHEMERAL_STARTUP_TIMEOUT_SECONDS: timeout,
    }
    if current.api.url:
        _check_reachable(current.api.url)
    plain = _WithoutTraceback()
    with contextlib.ExitStack() as stack:
        stack.enter_context(settings.temporary_settings({} if current.api.url else embedded))
        for logger in map(logging.getLogger, _RUN_LOGGERS):
            logger.addFilter(plain)
            stack.callback(logger.removeFilter, plain)
        yield


def _check_reachable(url: str) -> None:
    if failure := get_client(sync_client=True).api_healthcheck():
        address = re.sub(r"://[^/]*@", "://", url)
        raise ShardflowError(
            f"Cannot reach the Prefect API at {address} ({type(failure).__name__}).\n"
            "Start the server, correct PREFECT_API_URL, or pass --no-prefect."
        )
