"""Decides whether a job goes through Prefect, and prepares the process for it. Importing this is cheap."""

import contextlib
import json
import os
import re
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from shardflow.errors import UsageError
from shardflow.storage.urls import ENVIRONMENT_PREFIX

_MENTIONS_AN_API = re.compile(r"PREFECT_API_URL|\bapi\.url\b|\[(tool\.prefect\.)?api\]")


def quiet_defaults() -> None:
    """Call before importing Prefect, which sets up its telemetry on import. The user's own settings win."""
    os.environ.setdefault("DO_NOT_TRACK", "1")
    os.environ.setdefault("PREFECT_SERVER_ANALYTICS_ENABLED", "false")


def api_is_configured() -> bool:
    """Importing Prefect takes seconds, so it is asked only when one of its settings files names an API."""
    if os.environ.get("PREFECT_API_URL"):
        return True
    home = Path(os.environ.get("PREFECT_HOME", "~/.prefect")).expanduser()
    profiles = os.environ.get("PREFECT_PROFILES_PATH", home / "profiles.toml")
    for path in (profiles, ".env", "prefect.toml", "pyproject.toml"):
        with contextlib.suppress(OSError):
            if _MENTIONS_AN_API.search(Path(path).read_text(errors="replace")):
                quiet_defaults()
                from prefect.settings import get_current_settings

                return bool(get_current_settings().api.url)
    return False


def wants_flow(prefect: bool | None) -> bool:
    """A one-off verb runs as a flow when told to, or else when a Prefect API is configured."""
    return api_is_configured() if prefect is None else prefect


@contextlib.contextmanager
def as_references(options: Mapping[str, Any] | None) -> Iterator[dict[str, str]]:
    """Prefect stores a flow's parameters, so storage options travel as names of environment variables."""
    references, names = {}, []
    try:
        for key, value in (options or {}).items():
            if isinstance(value, str) and value.startswith(ENVIRONMENT_PREFIX):
                references[key] = value
                continue
            names.append(f"SHARDFLOW_OPTION_{uuid.uuid4().hex}")
            try:
                os.environ[names[-1]] = value if isinstance(value, str) else json.dumps(value)
            except TypeError:
                raise UsageError(f"The storage option {key} is not plain data, so a flow cannot take it.") from None
            references[key] = ENVIRONMENT_PREFIX + names[-1]
        yield references
    finally:
        for name in names:
            os.environ.pop(name, None)
