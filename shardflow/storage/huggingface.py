"""Repositories on the Hugging Face Hub, read by range through huggingface_hub's file system."""

from collections.abc import Mapping
from typing import Any

import msgspec

from shardflow.storage.base import Entry, Pinned
from shardflow.storage.generic import GenericStore


class HuggingFaceStore(GenericStore):
    reads_in_turn = False

    @staticmethod
    def _entry(path: str, details: Mapping[str, Any]) -> Entry:
        """A listing has no times, and every revision of a model has the same sizes. Git's hash tells them apart."""
        entry, digest = GenericStore._entry(path, details), details.get("blob_id")
        return msgspec.structs.replace(entry, version=f"{entry.size}-{digest}") if digest else entry

    def _fetch(self, file: Pinned, start: int, stop: int) -> Any:
        """The default would look the size up, and read 5 MB past every range."""
        return self._fs.cat_file(self.full_path(file.path), start, stop, cache_type="none", size=file.size)
