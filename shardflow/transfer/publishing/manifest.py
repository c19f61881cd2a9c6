"""`shardflow-manifest.json`: what was written, from what, and how. Only it can mean that a result is whole."""

import json
import posixpath
from collections.abc import Mapping
from typing import Any

import msgspec

from shardflow.checkpoint.account import AccountEntry
from shardflow.checkpoint.file_names import MANIFEST_NAME
from shardflow.errors import CheckpointError
from shardflow.storage.base import Entry, Store, is_inside
from shardflow.text import MIB, decode_text, format_size
from shardflow.transfer.reading.checksums import SourceChecks

MANIFEST_VERSION = 1
_MAX_BYTES = 256 * MIB


class _Versioned(msgspec.Struct):
    format_version: int


class SourceVersion(msgspec.Struct, frozen=True):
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


class WrittenPointer(msgspec.Struct):
    """A `latest` that a migration wrote. It is recorded beforehand, with the file that it was to replace."""

    content: bytes
    replaces: Entry | None = None


class LeftOut(msgspec.Struct):
    """A folder that a migration from `source` could not copy."""

    source: str
    reason: str


class Manifest(msgspec.Struct, omit_defaults=True):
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
    #: What a conversion did with each stored key. The first release kept no account.
    account: list[AccountEntry] = []
    #: The SHA-256 of each file of settings, by the option that names it. Sweeps record these, to notice an edit.
    settings: dict[str, str] = {}
    #: The further checkpoints that a result was computed from, in order. The checks of `source` cover them too.
    #: In a migration, other sources have brought files where each node copied its own ranks.
    other_sources: list[ManifestSource] = []
    #: The rest is a migration's.
    #: Why the files are not a whole checkpoint. With `weights_only`, all that it lacks is its optimizer files.
    incomplete: list[str] = []
    weights_only: bool = False
    #: The pointers in the folder above, by name, that are to name this checkpoint once it is whole.
    awaited_by: dict[str, bytes] = {}
    #: The pointers that migrations wrote in this folder, by name. None where the first release kept no record.
    pointers: dict[str, WrittenPointer] | None = None
    #: The folders under this one that migrations left out, by path.
    left_out: dict[str, LeftOut] = {}

    @property
    def sources(self) -> list[ManifestSource]:
        return [self.source, *self.other_sources]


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


def encode_manifest(manifest: Manifest) -> bytes:
    return msgspec.json.format(msgspec.json.encode(manifest)) + b"\n"


def placed(manifest: Manifest, folder: str) -> dict[str, ManifestFile]:
    """A manifest's files by their paths now that it lies in `folder`, which may have been moved or renamed.

    Files that lay beside its folder get a path with `..` where `folder` is the top.
    """
    up = [".."] * (manifest.folder.count("/") + 1)
    files = {}
    for file in manifest.files:
        if not is_inside(file.path):
            raise CheckpointError(f"The manifest in {folder or 'the folder'} names {file.path!r}, which is outside it.")
        own = file.path.removeprefix(f"{manifest.folder}/")
        inside = not manifest.folder or own != file.path
        files[posixpath.normpath(posixpath.join(folder, *([] if inside else up), own))] = file
    return files


def recorded_crcs(store: Store, folder: str) -> dict[str, str]:
    manifest = read_manifest(store, folder)
    return {path: file.crc32 for path, file in placed(manifest, folder).items()} if manifest else {}
