"""Pointers such as `latest`, which name the newest checkpoint in their folder. Each is copied after that checkpoint."""

import contextlib
import posixpath
from collections.abc import Callable, Collection
from dataclasses import dataclass

import msgspec

from shardflow.checkpoint.file_names import MANIFEST_NAME
from shardflow.checkpoint.pointers import MAX_POINTER_BYTES, pointed_folder, pointed_tag
from shardflow.errors import CheckpointError, StorageError
from shardflow.storage.base import Entry, Store, is_inside
from shardflow.text import natural_key
from shardflow.transfer.publishing import ownership
from shardflow.transfer.publishing.manifest import (
    MANIFEST_VERSION,
    Manifest,
    ManifestSource,
    WrittenPointer,
    encode_manifest,
    manifest_path,
    read_manifest,
)
from shardflow.transfer.reading.checksums import SourceChecks
from shardflow.transfer.running.lease import Lease
from shardflow.version import VERSION


@dataclass
class Pointer:
    """`content` is the source's as it was when the tree was listed: by now it may name a save that is not copied."""

    #: The folder that holds it: its path in the tree, and that folder on each side.
    folder: str
    source: Store
    destination: Store
    name: str
    content: bytes
    #: The destination's own file of this name, when it was last looked at.
    seen: Entry | None = None
    _seen_content: bytes = b""
    #: The folders beside it in the source.
    beside: Collection[str] = ()

    def __post_init__(self) -> None:
        self._look()

    def _look(self) -> None:
        self.seen = file = self.destination.stat(self.name)
        self._seen_content = b""
        with contextlib.suppress(CheckpointError):  # Another node's migration has just moved it.
            self._seen_content = self.destination.read(file, 0, min(file.size, MAX_POINTER_BYTES + 1)) if file else b""

    @property
    def path(self) -> str:
        return posixpath.join(self.folder, self.name)

    @property
    def target(self) -> str:
        return posixpath.join(self.folder, pointed_folder(self.name, pointed_tag(self.content), self.beside))

    def is_there(self) -> bool:
        return self.seen is not None and self._seen_content == self.content

    def is_newer(self) -> bool:
        """Whether it names a later checkpoint than the destination's own does, by the numbers in their names."""
        return natural_key(pointed_tag(self.content)) > natural_key(pointed_tag(self._seen_content))

    def needs_overwrite(self) -> bool:
        """Whether the destination's own was not written by a migration, or by one from another source."""
        if self.seen is None or self.is_there():
            return False
        tag = pointed_tag(self._seen_content)
        named = read_manifest(self.destination, tag) if is_inside(tag) else None
        urls = [source.url for source in named.sources] if named and named.verb == "migrate" else []
        if urls and self.source.url(tag) not in urls and not self.source.list_folder(tag).files:
            return True
        return not self._was_migrated(self.seen, tag, named)

    def _was_migrated(self, file: Entry, tag: str, named: Manifest | None) -> bool:
        """`named` is the manifest of the checkpoint that it names."""
        own = read_manifest(self.destination, "")
        if own and (record := (own.pointers or {}).get(self.name)):
            return self._seen_content == record.content or (
                record.replaces is not None and file.is_same(record.replaces)
            )
        # The first release kept no record, and a conversion's manifest has no room for one. Then `named` has to tell.
        if named and named.verb == "migrate":
            return named.pointers is None or (own is not None and own.verb != "migrate")
        from_here = own is not None and (own.verb, own.source.url, own.pointers) == ("migrate", self.source.url(), None)
        if named is None:
            return from_here and is_inside(tag) and not self.destination.list_folder(tag).files
        if any((listed.path, listed.version) == (self.name, file.version) for listed in named.files):
            return False  # That conversion wrote it here.
        return from_here or self.source.read_whole(manifest_path(tag)) == self.destination.read_whole(
            manifest_path(tag)
        )

    def copy(self, overwrite: bool, waiting: Callable[[], None], only_forwards: bool = False) -> bool:
        """False if it was already there. With `only_forwards` it is also False where it would need --overwrite."""
        before = self.seen
        self._look()
        if self.is_there() or (only_forwards and not self.is_newer()):
            return False
        lease = Lease(self.destination)
        with lease.held(waiting) as store:
            self._look()
            if self.is_there() or (only_forwards and (not self.is_newer() or self.needs_overwrite())):
                return False
            if self.seen and not (overwrite and before and before.is_same(self.seen)) and self.needs_overwrite():
                raise store.occupied(self.name)
            lease.begin_publishing()
            self._record(store)
            ownership.put(store, self.name, self.content, self.seen)
            self._look()
        if not self.is_there():
            raise StorageError(f"{self.destination.url(self.name)} did not read back as written. Run again.")
        return True

    def _record(self, store: Store) -> None:
        file = store.stat(MANIFEST_NAME)
        if manifest := manifest_for_records(store, file, self.source.url()):
            pointers = (manifest.pointers or {}) | {self.name: WrittenPointer(self.content, self.seen)}
            ownership.put(
                store, MANIFEST_NAME, encode_manifest(msgspec.structs.replace(manifest, pointers=pointers)), file
            )


def manifest_for_records(store: Store, file: Entry | None, source: str) -> Manifest | None:
    """The migration's manifest in `file`, or an empty one if there is no file. Any other has no room for records."""
    if file is None:
        origin = ManifestSource(source, "", [], SourceChecks())
        return Manifest(MANIFEST_VERSION, VERSION, "migrate", "", origin, {}, "", [], [], [])
    manifest = read_manifest(store, "")
    return manifest if manifest and manifest.verb == "migrate" else None
