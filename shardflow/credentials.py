"""Keeps credentials out of what Prefect stores: parameters, run names, states, logs and artifacts."""

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

from shardflow.storage.urls import ENVIRONMENT_PREFIX

BLOCK_PREFIX = "block:"
MASK = "********"
#: Storage options that are shown. Any other may be a credential, since each file system has its own names.
_PUBLIC = frozenset(
    {"endpoint_url", "region_name", "profile", "project", "account_name", "anon", "verify", "requester_pays", "block"}
)
_IN_A_URL = re.compile(r"(?<=://)[^/:@\s]*:[^@\s]*(?=@)|(?<=\?)(?=\S*=)\S+")
#: Replacing shorter ones in free text would garble it, and show where they match.
_SHORTEST_SECRET = 6

_known: set[str] = set()


def is_reference(value: Any) -> bool:
    return isinstance(value, str) and value.startswith((ENVIRONMENT_PREFIX, BLOCK_PREFIX))


def masked(value: Any, key: str = "", is_option: bool = False) -> Any:
    """A flow's parameters as they may be stored."""
    if isinstance(value, Mapping):
        inside = is_option or key.endswith("_options")
        return {name: masked(inner, str(name), inside) for name, inner in value.items()}
    if isinstance(value, list | tuple):
        return [masked(inner, key, is_option or key.endswith("_options")) for inner in value]
    if value is None or isinstance(value, bool) or is_reference(value):
        return value
    if key.endswith("_options") or (is_option and key not in _PUBLIC):
        return MASK
    if isinstance(value, os.PathLike):  # A path has lost one of a URL's slashes.
        return re.sub(r"(?<=:/)[^/:@\s]*:[^@\s]*(?=@)|(?<=\?)(?=\S*=)\S+", MASK, str(value))
    return _IN_A_URL.sub(MASK, value) if isinstance(value, str) and "://" in value else value


def remember(parameters: Mapping[str, Any]) -> None:
    """From now on `scrubbed` removes the secrets in these parameters, and those that they name in the environment."""
    _known.update(secret for secret in _secrets(parameters, "", False) if len(secret) >= _SHORTEST_SECRET)


def _secrets(value: Any, key: str, is_option: bool) -> Iterator[str]:
    if isinstance(value, Mapping):
        for name, inner in value.items():
            yield from _secrets(inner, str(name), is_option or key.endswith("_options"))
    elif isinstance(value, list | tuple):
        for inner in value:
            yield from _secrets(inner, key, is_option)
    elif isinstance(value, str):
        if is_option and re.search(r"(?i)key|secret|token|pass|credential|connection_string|auth", key):
            from_environment = value.startswith(ENVIRONMENT_PREFIX)
            secret = os.environ.get(value.removeprefix(ENVIRONMENT_PREFIX), "") if from_environment else value
            yield from () if is_reference(secret) else (secret,)
        elif "://" in value:
            yield from _IN_A_URL.findall(value)


def scrubbed(text: str) -> str:
    """Libraries quote their arguments in errors."""
    for secret in sorted(_known, key=len, reverse=True):
        text = text.replace(secret, MASK).replace(repr(secret)[1:-1], MASK)
    return text
