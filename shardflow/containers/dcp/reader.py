"""Opens the chunks that a `.metadata` lists, and joins them into tensors. No tensor data is read."""

import posixpath
from collections import defaultdict
from collections.abc import Mapping

from shardflow.checkpoint.model import Role, SourceFile, Sources, Tensor
from shardflow.checkpoint.pieces import Computed
from shardflow.checkpoint.tiling import assemble
from shardflow.containers.dcp.archives import ArchiveOpener, Opened, Wanted
from shardflow.containers.dcp.metadata import Item, Metadata, Range, Shape, parse_metadata
from shardflow.containers.read_errors import read_all
from shardflow.containers.stored import Stored
from shardflow.errors import UnsupportedError
from shardflow.storage.base import Entry, Listing, Store
from shardflow.text import GIB, format_size, natural_key, some
from shardflow.threads import REQUESTS_AT_ONCE

_MAX_METADATA_BYTES = GIB
_ARCHIVES_PER_TASK = 32

Archives = Mapping[tuple[Range, str | None, Shape], Opened]


def read_metadata(root: Store, file: Entry) -> Metadata:
    if file.size > _MAX_METADATA_BYTES:
        raise UnsupportedError(f"it is larger than {format_size(_MAX_METADATA_BYTES)}")
    return parse_metadata(root.read(file, 0, file.size), posixpath.dirname(file.path))


def open_chunks(root: Store, listing: Listing, metadata: Metadata, sources: Sources) -> Archives:
    by_file: dict[str, dict[tuple[Range, str | None, Shape], Wanted]] = defaultdict(dict)
    for key, item in metadata.items.items():
        for _, sizes, where in item.chunks:
            by_file[where.path].setdefault((where, item.dtype, sizes), Wanted(where, key, item.dtype, sizes))
    findings: list[str] = []
    tasks: list[tuple[Entry, int, list[Wanted]]] = []
    for path in sorted(by_file, key=natural_key):
        wanted = sorted(by_file[path].values(), key=lambda wanted: wanted.range)
        file, end = listing.files.get(path) or root.stat(path), max(sum(w.range[1:]) for w in wanted)
        if file is None:
            findings.append(f"{root.url(path)} is missing. It holds pieces of {some((w.key for w in wanted), 2)}.")
        elif file.size < end:
            findings.append(f"{root.url(path)} is cut short: it has {file.size:,} of its {end:,} bytes.")
        else:
            index = sources.add_file(SourceFile(file.path, file.size, file.version))
            tasks += [
                (file, index, wanted[at : at + _ARCHIVES_PER_TASK]) for at in range(0, len(wanted), _ARCHIVES_PER_TASK)
            ]
    opener = ArchiveOpener(root)
    batches = read_all(
        lambda task: opener.open(task[0], sources.files[task[1]], task[1], task[2]),
        tasks,
        lambda task: root.url(task[0].path),
        findings,
        threads=REQUESTS_AT_ONCE if root.remote else 1,
    )
    for source in sources.files:
        source.checksums.sort(key=lambda record: record[:2])
    return {
        (wanted.range, wanted.dtype, wanted.sizes): opened
        for task, batch in zip(tasks, batches, strict=True)
        for wanted, opened in zip(task[2], batch, strict=True)
    }


def stored_tensor(key: str, item: Item, dtype: str, opened: list[Opened]) -> Stored:
    views = [(chunk.corner, one.view) for chunk, one in zip(item.chunks, opened, strict=True) if one.view]
    views.sort(key=lambda placed: placed[0])
    placed = [(corner, Tensor(key, Role.OPAQUE, dtype, view.shape, view.pieces)) for corner, view in views]
    nothing = ((0,), Tensor(key, Role.OPAQUE, dtype, (0,), Computed()))
    whole = assemble(item.shape, placed or [nothing])
    digest = tuple((corner, *view[2:], view.storage.nbytes, view.storage.crc) for corner, view in views)
    return Stored(
        dtype,
        item.shape,
        whole.pieces,
        place=(dtype, item.shape, whole.pieces),
        digest=None if any(view.storage.crc is None for _, view in views) else (dtype, digest),
        sharded=item.sharded,
        record=opened[0].value if whole.numel == 1 else None,
    )
