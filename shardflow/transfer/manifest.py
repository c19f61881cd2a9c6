"""`shardflow-manifest.json`: what was written, from what, and how. Only it means that a result is whole."""

import json
import posixpath
from collections.abc import Mapping
from typing import Any

import msgspec

from shardflow.errors import CheckpointError
from shardflow.formats.side_files import MANIFEST_NAME
from shardflow.storage.base import Entry, Store
from shardflow.text import MIB, decode_text, format_size
from shardflow.transfer.checksums import SourceChecks

MANIFEST_VERSION = 1
_MAX_BYTES = 256 * MIB


class _Versioned(msgspec.Struct):
    format_version: int


class SourceVersion(msgspec.Struct):
    path: str
    size: int
    version: str


class ManifestSource(msgspec.Struct):
    """Paths are relative to `url`."""

    url: str
    tag: str
    files: list[SourceVersion]
    checks: SourceChecks


class ManifestFile(msgspec.Struct):
    path: str
    size: int
    crc32: str
    #: What the store called this version of the file, to tell later whether it is still the same.
    version: str = ""


class Manifest(msgspec.Struct):
    """Paths are relative to the destination. The manifest itself lies in `folder`."""

    format_version: int
    shardflow_version: str
    verb: str
    fingerprint: str
    source: ManifestSource
    options: dict[str, Any]
    folder: str
    files: list[ManifestFile]
    notes: list[str]
    warnings: list[str]


def manifest_path(folder: str) -> str:
    return posixpath.join(folder, MANIFEST_NAME)


def changed_options(manifest: Manifest, options: Mapping[str, Any]) -> list[str]:
    """An option that is newer than the manifest was not set then. The tag only says how the source was named."""
    return [
        key
        for key, value in json.loads(json.dumps(options)).items()
        if key != "tag" and (manifest.options[key] != value if key in manifest.options else value)
    ]


def read_manifest(store: Store, folder: str) -> Manifest | None:
    """None unless there is one that this release can read."""
    file = store.stat(manifest_path(folder))
    try:
        return None if file is None else load_manifest(store, file)
    except CheckpointError:
        return None


def load_manifest(store: Store, file: Entry) -> Manifest:
    if file.size > _MAX_BYTES:
        raise CheckpointError(f"{store.url(file.path)} has {format_size(file.size)}, which is more than any manifest.")
    try:
        text = decode_text(store.read(file, 0, file.size))
        if (version := msgspec.json.decode(text, type=_Versioned).format_version) != MANIFEST_VERSION:
            raise CheckpointError(f"{store.url(file.path)} has format version {version}. Upgrade shardflow to read it.")
        return msgspec.json.decode(text, type=Manifest)
    except (msgspec.DecodeError, RecursionError) as error:
        raise CheckpointError(f"{store.url(file.path)} is damaged: {error}.") from None


def write_manifest(store: Store, manifest: Manifest) -> None:
    store.write(manifest_path(manifest.folder), msgspec.json.format(msgspec.json.encode(manifest)) + b"\n")
