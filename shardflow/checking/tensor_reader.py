"""Reads single tensors, or boxes of them, from a checkpoint whose headers were read once."""

import difflib
import functools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from shardflow.checkpoint.layout import Layout, Slice
from shardflow.checkpoint.model import Role, Tensor
from shardflow.checkpoint.tiling import narrow
from shardflow.conversion.replicas import check_replicas
from shardflow.conversion.stages import Validated
from shardflow.errors import CheckpointError
from shardflow.text import MIB, some
from shardflow.transfer.planning.reads import Buffer, plan_reads
from shardflow.transfer.reading.checksums import check_sources
from shardflow.transfer.reading.filling import perform_reads
from shardflow.transforms.renaming import unpadded

_BYTES_IN_FLIGHT = 64 * MIB


class TensorReader:
    def __init__(self, validated: Validated) -> None:
        self._checkpoint, self._root = validated.checkpoint, validated.discovered.root
        self._best = self._checkpoint.state_dict()
        self._copies: dict[str, dict[str, Tensor]] = {}
        for tensor in self._checkpoint.tensors.values():
            self._copies.setdefault(tensor.name, {})[tensor.kind] = tensor
        self._replicas = {(copies[0].name, copies[0].kind): copies for copies in self._checkpoint.replicas}
        self._check_splits = functools.cache(lambda: check_replicas(replace(self._checkpoint, replicas=[]), self._root))
        #: The names of the model's tensors, second names included.
        self.names = dict.fromkeys(name for name, tensor in self._checkpoint.entries().items() if tensor)

    def find(self, name: str, role: str | None) -> Tensor:
        """Vocabulary padding is left out, as in an export."""
        checkpoint = self._checkpoint
        name = checkpoint.aliases.get(name, name)
        if not (copies := self._copies.get(name)):
            close = difflib.get_close_matches(name, self.names)
            hint = f"Did you mean {some(close)}?" if close else "`shardflow inspect` lists its tensors."
            raise CheckpointError(f"{checkpoint.url} has no tensor {name}. {hint}")
        # Without a split rule, even a working weight is only one rank's shard.
        if role not in (Role.WEIGHT, Role.FROZEN, Role.BUFFER) or checkpoint.topology.tp > 1:
            checkpoint.require_masters()
        if tensor := self._best.get(name) if role is None else copies.get(role):
            return unpadded(checkpoint, tensor)
        checkpoint.require_optimizer()
        raise CheckpointError(f"{checkpoint.url} has no {role or 'weight'} for {name}, only: {some(copies)}.")

    def read(self, tensor: Tensor, box: Sequence[tuple[int, int]] = ()) -> Buffer:
        """The bytes of a tensor that `find` gave. `box` has a start and a stop for each of its first axes."""

        def part(whole: Tensor) -> Tensor:
            for axis, (start, stop) in enumerate(box):
                whole = narrow(whole, axis, start, stop)
            return whole

        checkpoint, wanted = self._checkpoint, part(tensor)
        self._check_splits()
        if copies := self._replicas.get((tensor.name, tensor.kind)):
            check_replicas(replace(checkpoint, replicas=[list(map(part, copies))], presumed_splits=[]), self._root)
        buffer, layout = np.empty(wanted.nbytes, np.uint8), Layout(checkpoint.sources, [wanted])
        slices = [Slice(0, 0, 0, wanted.numel, wanted.dtype)] if buffer.size else []
        reads = plan_reads(layout, slices, self._root, _BYTES_IN_FLIGHT)
        spans = perform_reads(layout, reads, self._root, buffer, np.empty(_BYTES_IN_FLIGHT, np.uint8))
        check_sources(checkpoint.sources, spans, self._root)
        return buffer
