"""Joins what the ranks saved under one key into a whole tensor, and checks that their copies agree."""

from collections.abc import Hashable, Sequence
from typing import Any, NoReturn

from shardflow.checkpoint.dtypes import itemsize
from shardflow.checkpoint.model import Role, Tensor
from shardflow.checkpoint.pieces import Computed
from shardflow.checkpoint.tiling import assemble
from shardflow.checkpoint.values import View
from shardflow.containers.distributed_tensors.reader import Shape, Share, as_share
from shardflow.containers.read_errors import read_all
from shardflow.containers.stored import Stored, check_tensor
from shardflow.errors import CheckpointError, IncompleteCheckpointError
from shardflow.findings import Code, Finding


def refuse_mixed(message: str, *urls: str) -> NoReturn:
    raise CheckpointError.of(Finding(Code.MIXED, message, "Restore the files of one save.", files=urls))


def shares_of(urls: Sequence[str], values: Sequence[dict[Any, Any]]) -> list[dict[Any, Share]]:
    """Return each rank's DTensors and ShardedTensors by key, and refuse a file that another rank saved."""

    def read(rank: int) -> dict[Any, Share]:
        return {key: share for key, value in values[rank].items() if (share := as_share(str(key), value))}

    ranks = read_all(read, range(len(urls)), urls.__getitem__, threads=1)
    for rank, shares in enumerate(ranks):
        for share in shares.values():
            if share.ranks > len(urls):
                message = f"{urls[rank]} was saved by a job of {share.ranks} ranks, and only {len(urls)} have a file."
                raise IncompleteCheckpointError.of(Finding(Code.MISSING, message, "Copy the other ranks' files here."))
            if share.rank not in (None, rank):
                refuse_mixed(f"{urls[rank]} holds the share of rank {share.rank}, and not of rank {rank}.", urls[rank])
    return ranks


def _digest(view: View) -> Hashable:
    return None if view.storage.crc is None else (*view[1:], view.storage.nbytes, view.storage.crc)


def are_different(left: View, right: View) -> bool:
    """Whether the headers show it. A CRC says nothing of a view whose storage also holds padding."""
    if (left.dtype, left.shape) != (right.dtype, right.shape):
        return True
    whole = all(view.numel * itemsize(view.dtype) == view.storage.nbytes for view in (left, right))
    known = left.storage.crc is not None and right.storage.crc is not None and left.strides == right.strides
    return whole and known and left.storage.crc != right.storage.crc


def as_tensor(name: str, view: View) -> Tensor:
    return Tensor(name, Role.OPAQUE, view.dtype, view.shape, view.pieces)


def join(name: str, shares: Sequence[Share | None], urls: Sequence[str]) -> Stored:
    """Return the whole tensor. Of a box that several replicas hold, the first rank's copy is used."""
    first = shares[0]
    boxes: dict[Shape, tuple[View, str]] = {}
    for share, url in zip(shares, urls, strict=True):
        if not first or not share or (share.dtype, share.shape, share.count) != (first.dtype, first.shape, first.count):
            refuse_mixed(f"{urls[0]} and {url} disagree on the type, shape or mesh of {name}.", url)
        for corner, view in share.boxes:
            known, holder = boxes.setdefault(corner, (view, url))
            if are_different(known, view):
                refuse_mixed(f"{holder} and {url} are replicas, but hold different values of {name}.", url)
    assert first
    check_tensor(name, first.shape)
    placed = [(corner, as_tensor(name, view)) for corner, (view, _) in sorted(boxes.items())]
    whole = assemble(first.shape, placed or [((0,), Tensor(name, Role.OPAQUE, first.dtype, (0,), Computed()))])
    digests = tuple(_digest(view) for view, _ in boxes.values())
    place = first.dtype, first.shape, whole.pieces
    return Stored(first.dtype, first.shape, whole.pieces, place, digests if all(digests) else None, sharded=True)
