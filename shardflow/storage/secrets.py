"""Keeps credentials out of the messages that other libraries and services write."""

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import quote

_SECRET_NAME = re.compile(r"(?i)key|secret|token|passw|passphrase|credential|connection_string|sas|auth|cookie|sig")
_STORE_VARIABLE = re.compile(r"AWS_|AZURE_|GOOGLE_|GCS|FSSPEC_|HF_")
_SIGNED_QUERY = re.compile(r"(?i)\b(sig|signature|credential|security-token|access_token|accountkey)=[^&;\s'\"]+")
_URL_USER = re.compile(r"://[^/\s]*:[^/\s]*@")
_SHORTEST = 5
HIDDEN = "***"


def _values(options: Any, secret: bool = False) -> Iterator[str]:
    if isinstance(options, Mapping):
        for name, value in options.items():
            yield from _values(value, secret or bool(_SECRET_NAME.search(str(name))))
    elif isinstance(options, list | tuple):
        for value in options:
            yield from _values(value, secret)
    elif secret and isinstance(options, str | int) and len(text := str(options)) >= _SHORTEST:
        yield from (text, text.strip(), quote(text, safe=""), repr(text)[1:-1])


class Secrets:
    """The values of the options and of the stores' variables whose names mark them as credentials."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        variables = {name: value for name, value in os.environ.items() if _STORE_VARIABLE.match(name)}
        self._values = sorted({*_values(options), *_values(variables)} - {""}, key=len, reverse=True)

    def hide(self, message: str) -> str:
        for value in self._values:
            message = message.replace(value, HIDDEN)
        return _URL_USER.sub(f"://{HIDDEN}@", _SIGNED_QUERY.sub(rf"\1={HIDDEN}", message))
