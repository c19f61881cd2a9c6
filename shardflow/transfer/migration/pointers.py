"""`latest` files, which are copied after the checkpoints that they name."""

import posixpath
from dataclasses import dataclass

from shardflow.errors import StorageError
from shardflow.formats.file_roles import pointed_tag
from shardflow.storage.base import STATE_FOLDER, Entry, is_inside
from shardflow.transfer.manifest import read_manifest
from shardflow.transfer.migration.survey import Survey


@dataclass
class Pointer:
    """As it was when the tree was listed: by now it may name a save that this migration does not hold."""

    survey: Survey
    name: str
    content: bytes

    @classmethod
    def read(cls, survey: Survey, file: Entry) -> "Pointer":
        return cls(survey, file.path, survey.source.read(file, 0, file.size))

    @property
    def path(self) -> str:
        return posixpath.join(self.survey.folder.path, self.name)

    @property
    def target(self) -> str:
        return posixpath.join(self.survey.folder.path, pointed_tag(self.content))

    def is_there(self) -> bool:
        return self.survey.destination.read_whole(self.name) == self.content

    def displaces_another_run(self) -> bool:
        """Whether the destination's own names a checkpoint that did not come from this source."""
        source, destination = self.survey.source, self.survey.destination
        tag = pointed_tag(destination.read_whole(self.name) or b"")
        if not is_inside(tag) or not destination.list_folder(tag).files or source.list_folder(tag).files:
            return False
        manifest = read_manifest(destination, tag)
        return manifest is None or (manifest.verb == "migrate" and manifest.source.url != source.url(tag))

    def copy(self) -> bool:
        """False if it was already there."""
        if self.is_there():
            return False
        self.survey.destination.write(self.name, self.content)
        self.survey.destination.prune(STATE_FOLDER)
        if not self.is_there():
            raise StorageError(f"{self.survey.destination.url(self.name)} did not read back as written. Run again.")
        return True
