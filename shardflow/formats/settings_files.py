"""Small JSON files that the user writes, read as DeepSpeed reads its config: comments and all."""

import posixpath
from collections.abc import Mapping
from typing import Any

import hjson

from shardflow.errors import UsageError
from shardflow.storage.urls import open_store
from shardflow.text import decode_text


def read_settings(url: str, option: str, storage_options: Mapping[str, Any]) -> Any:
    folder, name = posixpath.split(url)
    data = open_store(folder or ".", storage_options).read_whole(name) if name else None
    if data is None:
        raise UsageError(f"{option}: there is no file {url}.")

    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        for key, value in pairs:
            if key in merged:
                raise UsageError(f"{option}: {url} sets {key!r} twice. Remove one of them.")
            merged[key] = value
        return merged

    text = decode_text(data)
    # Without this check Hjson would take YAML for a flat object, and its nested keys would be ignored.
    if not any(line.lstrip().startswith(("{", "[")) for line in text.splitlines()):
        raise UsageError(f"{option}: {url} is not JSON. It must begin with {{ or [.")
    try:
        return hjson.loads(text, object_pairs_hook=without_repeats)
    except (ValueError, IndexError, RecursionError) as error:
        raise UsageError(f"{option}: {url} is not valid JSON: {error}.") from error
