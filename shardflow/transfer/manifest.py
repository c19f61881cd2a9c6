"""`shardflow-manifest.json`: what was written, from what, and how. Only it means that a result is whole."""

import posixpath
from typing import Any

import msgspec

from shardflow.formats.side_files import MANIFEST_NAME
from shardflow.storage.base import Store
from shardflow.transfer.checksums import SourceChecks

MANIFEST_VERSION = 1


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


def read_manifest(store: Store, folder: str) -> Manifest | None:
    """None unless there is one that this release can read."""
    data = store.read_whole(manifest_path(folder))
    try:
        manifest = None if data is None else msgspec.json.decode(data, type=Manifest)
    except msgspec.DecodeError:
        return None
    return manifest if manifest and manifest.format_version == MANIFEST_VERSION else None


def write_manifest(store: Store, manifest: Manifest) -> None:
    store.write(manifest_path(manifest.folder), msgspec.json.format(msgspec.json.encode(manifest)) + b"\n")
