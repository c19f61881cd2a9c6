"""The tensors in a checkpoint's files that its reader made nothing of, such as an optimizer that it cannot read."""

import math
from collections.abc import Iterator

from shardflow.checking.opening import Opened
from shardflow.checking.pairing import Pairing
from shardflow.checking.saved_values import flattened, saved_values
from shardflow.checkpoint.account import REDUNDANT
from shardflow.checkpoint.footprints import Coverage, Stretch, footprint
from shardflow.checkpoint.model import Checkpoint, Role, Tensor
from shardflow.checkpoint.pieces import Whole
from shardflow.checkpoint.values import View
from shardflow.containers.nested_tensors import AnyTensor, tensors_in

#: A tensor of at most this size is a single number, which a reader takes by value.
_NUMBER_BYTES = 8


def pair_unknown_tensors(pairing: Pairing) -> None:
    """They can only be paired between checkpoints that are laid out alike. Otherwise they are listed."""
    sides, tally = pairing.sides, pairing.tally
    first, second = unknown = [_unknown_tensors(side.checkpoint, side.discovered.found.others) for side in sides]
    layouts = [(side.checkpoint.format, side.checkpoint.topology, side.checkpoint.zero_stage) for side in sides]
    paired = {key for key in first if layouts[0] == layouts[1] and len(first[key]) == len(second.get(key, ()))}
    for key in sorted(paired):
        for number, (one, other) in enumerate(zip(first[key], second[key], strict=True)):
            pairing.add(key, f"unknown tensor {number}" if len(first[key]) > 1 else "unknown tensor", one, other)
    for side, own in zip(sides, unknown, strict=True):
        reason = f"their role in {side.url} is unknown, and the other side does not store them alike"
        tally.skip(own.keys() - paired, reason, tensor=True)
        tally.skip(side.checkpoint.account.unopened, f"only the weights of {side.url} were read", tensor=True)
        if side.checkpoint.optimizer_problem:
            unseen = not own and not _keeps_optimizer_as_values(side)
            tally.skip(["optimizer"], f"it cannot be read as an optimizer in {side.url}", tensor=unseen)
    tally.notes += sorted({problem for side in sides if (problem := side.checkpoint.optimizer_problem)})


def _keeps_optimizer_as_values(side: Opened) -> bool:
    """A state dict's reader leaves an optimizer that it cannot read among the training state, under its own keys."""
    return any(saved.is_tensor and "optim" in key for key, saved in saved_values(side.checkpoint).items())


def _unknown_tensors(checkpoint: Checkpoint, other_models: tuple[str, ...]) -> dict[str, list[Tensor]]:
    """By stored key, with one for each rank that has the key. Copies of known tensors are left out.

    So are the files in the folders of `other_models`, since each of those is compared by itself.
    """
    known = Coverage(_known_bytes(checkpoint))
    records = [
        (index, record, Stretch(index, record.offset, record.offset + record.size))
        for index, file in enumerate(checkpoint.sources.files)
        if not file.is_elsewhere
        if file.path.rpartition("/")[0] not in other_models
        for record in file.checksums
    ]
    copies = {(one.size, one.crc) for _, one, stretch in records if one.crc is not None and known.touches(stretch)}
    unknown: dict[str, list[Tensor]] = {}
    keyed: list[Stretch] = []
    for key, values in checkpoint.account.stored.items():
        for _, tensor in tensors_in(values):
            stretches = list(_bytes_of(tensor))
            keyed += stretches
            is_copy = isinstance(tensor, View) and (tensor.storage.nbytes, tensor.storage.crc) in copies
            if math.prod(tensor.shape) > 1 and not is_copy and not any(map(known.touches, stretches)):
                found = Tensor(f"/{key}", Role.OPAQUE, tensor.dtype, tensor.shape, tensor.pieces)
                unknown.setdefault(key, []).append(found)
    listed = Coverage(keyed)
    for index, record, stretch in records:  # A reader need not list the keys of every file.
        is_seen = (record.size, record.crc) in copies or known.touches(stretch) or listed.touches(stretch)
        if record.size > _NUMBER_BYTES and not is_seen and checkpoint.account.dropped.get(record.name) != REDUNDANT:
            path = checkpoint.sources.files[index].path.removeprefix(f"{checkpoint.tag}/")
            found = Tensor("", Role.OPAQUE, "uint8", (record.size,), Whole(index, record.offset))
            unknown.setdefault(path, []).append(found)
    return unknown


def _bytes_of(tensor: AnyTensor) -> Iterator[Stretch]:
    return footprint(tensor.pieces, tensor.dtype, tensor.shape)


def _known_bytes(checkpoint: Checkpoint) -> list[Stretch]:
    """The bytes of all that `verify` compares or lists under a name of its own."""
    values = saved_values(checkpoint) | flattened(checkpoint.training.other_ranks.items(), checkpoint.url)
    tensors: list[AnyTensor] = [*checkpoint.tensors.values(), *(one.tensor for one in values.values() if one.tensor)]
    tensors += [tensor for group in (*checkpoint.shards.values(), *checkpoint.replicas) for tensor in group]
    tensors += [tensor for _, tensor in tensors_in([checkpoint.module.get(alias) for alias in checkpoint.aliases])]
    tensors += [tensor for _, tensor in tensors_in(checkpoint.layout_values)]
    stretches = [stretch for tensor in tensors for stretch in _bytes_of(tensor)]
    # A buffer that ranks share out lies in each rank's part of it.
    for index in {one.space[0] for one in stretches if isinstance(one.space, tuple)}:
        stripes = checkpoint.sources.stripes[index]
        stretches += [Stretch(file, at, at + 1) for file, at in zip(stripes.files, stripes.offsets, strict=True)]
    return stretches
