"""The names of the shards, and the files near them that say what the whole model holds."""

import contextlib
import re
from dataclasses import dataclass
from typing import Any

from shardflow.errors import StorageError
from shardflow.formats.side_files import MODEL_FILES
from shardflow.storage.base import Entry, Listing, Store
from shardflow.text import json_object

#: The rank, counted from one, then the number of the joined file that the tensors belong in, and how many there are.
SHARD = re.compile(r"shard-([0-9]{5})-model-([0-9]{5})-of-([0-9]{5})\.safetensors")
NEMO_MODEL, _NEMO_METADATA = "model", ".hf_metadata"
_NEMO_NAMES, _INDEX, _CONFIG = "fqn_to_file_index_mapping.json", "model.safetensors.index.json", "config.json"


@dataclass
class Description:
    """Each of these is empty where nothing records it."""

    side_files: list[Entry]
    config: dict[str, Any]
    #: The names of all tensors, and the URL of the file that lists them.
    names: list[str]
    index: str


def has_shards(listing: Listing) -> bool:
    return any(map(SHARD.fullmatch, listing.files))


def describe(store: Store, listing: Listing) -> Description:
    files = (store.list_folder(_NEMO_METADATA).files if _NEMO_METADATA in listing.folders else {}) | listing.files
    config, names = (
        json_object(store.read(file, 0, file.size)) if (file := files.get(name)) else {}
        for name in (_CONFIG, _NEMO_NAMES)
    )
    index = store.url(files[_NEMO_NAMES].path) if names else ""
    if not names and store.url().rstrip("/").endswith("/sharded") and (above := store.parent()):
        with contextlib.suppress(StorageError):  # Access may be granted for the one folder.
            names, index = json_object(above.read_whole(_INDEX)).get("weight_map") or {}, above.url(_INDEX)
    side_files = [file for name, file in sorted(files.items()) if MODEL_FILES.fullmatch(name)]
    return Description(side_files, config, list(names), index)
