"""Decides whether a job goes through Prefect, and prepares the process for it. Importing this is cheap."""

import contextlib
import os
import re
from pathlib import Path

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
