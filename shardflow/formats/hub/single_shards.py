"""Refuses one file of a sharded checkpoint, which would otherwise be read as a whole model."""

import posixpath
import re
from collections.abc import Iterable

from shardflow.errors import UnsupportedError
from shardflow.storage.base import Listing, Store
from shardflow.text import natural_key, some

_COUNT = re.compile(r"(?:[0-9][-_]of[-_]|world_size[-_]?)([0-9]{1,7})")
_RANK = re.compile(
    r"(?<![a-z])(?:rank|shard|part|[tpe]p|mp|consolidated)[-_.]?([0-9]{1,7}(?:_[0-9]{3})*)(?![a-z0-9])", re.IGNORECASE
)
_RANK_FOLDER = re.compile(r"(?:[a-z]+_)*rank[-_]?[0-9]{1,7}(?:_\w+)?")


def refuse_single_shard(store: Store, listing: Listing, name: str) -> None:
    """`name` is a file in the folder `store` that is about to be read alone."""
    count, folder, parent = _COUNT.search(name), posixpath.basename(store.root), store.parent()
    if count and int(count[1]) > 1:
        sign = f"its name says that there are {int(count[1]):,} shards"
    elif others := _other_ranks(name, listing.files):
        sign = f"beside it are {some(others, 3)}"
    elif _RANK_FOLDER.fullmatch(folder) and parent and (others := _other_ranks(folder, parent.list_folder().folders)):
        sign = f"beside its folder are {some(others, 3)}"
    elif _RANK_FOLDER.fullmatch(folder) and re.search("[1-9]", folder):
        sign = "its folder is that of a later rank"
    else:
        return
    raise single_shard(store.url(name), sign)


def single_shard(url: str, sign: str) -> UnsupportedError:
    return UnsupportedError(
        f"{url} is one part of a sharded checkpoint: {sign}.\n"
        "One part alone is not the model. Give the folder of all the parts, or join them with the tool that saved them."
    )


def _other_ranks(name: str, names: Iterable[str]) -> list[str]:
    form = _RANK.sub("#", name)
    if form == name:
        return []
    return sorted((other for other in names if other != name and _RANK.sub("#", other) == form), key=natural_key)
