"""What Megatron and NeoX keep beside DeepSpeed's own state: their `args`, and their random generators."""

import copy
import dataclasses
import struct
from collections.abc import Callable
from typing import Any

from shardflow.checkpoint.merging import PerRank
from shardflow.checkpoint.model import Sources
from shardflow.checkpoint.topology import Topology
from shardflow.checkpoint.values import Record, Storage, as_view
from shardflow.storage.base import Store

_TRACKER, _DEVICE = "rng_tracker_states", "cuda_rng_state"
#: This one must draw the same numbers on all tensor-parallel ranks, as the device's default generator must.
_SHARED_TRACKER = "data-parallel-rng"
#: A GPU's generator ends with its seed and offset. The processor's is a Mersenne Twister.
_PHILOX_BYTES, _TWISTER_BYTES, _TWISTER_WORDS = (16, 816), 5056, 624
#: Far apart, since the jobs seed neighbouring ranks with neighbouring numbers.
_SEED_STEP = 1_000_003


def _each(value: Any, change: Callable[[Any], Any]) -> Any:
    return PerRank(list(map(change, value.values))) if isinstance(value, PerRank) else change(value)


def updated_args(saved: Any, topology: Topology, ep: int | None, padded_rows: int | None) -> Any:
    """On load, both frameworks compare these with the job's. No key is added, and DP alone changes none."""
    sizes = {
        "tensor_model_parallel_size": topology.tp,
        "model_parallel_size": topology.tp,
        "pipeline_model_parallel_size": topology.pp,
        "transformer_pipeline_model_parallel_size": topology.pp,
        "moe_expert_parallel_size": ep,
        "padded_vocab_size": padded_rows,
    }

    def update(args: Any) -> Any:
        if isinstance(args, Record):
            return dataclasses.replace(args, state=update(args.state))
        changed = {key: size for key, size in sizes.items() if size and args.get(key) not in (None, size)}
        derived = {"data_parallel_size": topology.dp, "world_size": topology.world_size}
        return args | changed | {key: size for key, size in derived.items() if changed and key in args}

    return _each(saved, update)


def dealt_random_states(saved: Any, dp: int) -> Any:
    """With data_parallel_random_init, Megatron's `rng_state` has an entry for each data-parallel rank."""
    return _each(saved, lambda states: [states[rank % len(states)] for rank in range(dp)])


class Reseeder:
    """A new rank takes the state of an old one. Unless reseeded, the two would drop out the same activations."""

    def __init__(self, sources: Sources, store: Store) -> None:
        self._sources, self._store = sources, store
        self._read: dict[Storage, bytes] = {}
        self.reseeded = self.failed = False

    def state(self, value: Any, new_stages: int, new_ranks: int) -> Any:
        """For a rank that is so many stages and tensor-parallel ranks beyond the one that saved `value`."""
        if isinstance(value, PerRank | list):
            items = value.values if isinstance(value, PerRank) else value
            return type(value)([self.state(item, new_stages, new_ranks) for item in items])
        if not isinstance(value, dict) or not (new_stages or new_ranks):
            return value
        shared, state = new_stages << 10, copy.copy(value)

        def trackers(saved: Any) -> Any:
            return {
                name: self._generator(generator, shared + new_ranks * (name != _SHARED_TRACKER))
                for name, generator in saved.items()
            }

        if state.get(_TRACKER):
            state[_TRACKER] = _each(state[_TRACKER], trackers)
        if _DEVICE in state:
            state[_DEVICE] = _each(state[_DEVICE], lambda saved: self._generator(saved, shared))
        if "rng_state" in state:
            state["rng_state"] = self.state(state["rng_state"], new_stages, new_ranks)
        return state

    def _generator(self, saved: Any, shift: int) -> Any:
        view = as_view(saved)
        if not shift:
            return saved
        known = view and view.numel == view.storage.nbytes and view.numel in (*_PHILOX_BYTES, _TWISTER_BYTES)
        if not view or not known or saved.args[0] is not view.storage:
            self.failed = True
            return saved
        storage = view.storage
        if storage not in self._read:
            self._read[storage] = self._store.read(self._sources.files[storage.file], storage.offset, storage.nbytes)
        data = bytearray(self._read[storage])
        at = 0 if len(data) == _TWISTER_BYTES else len(data) - 16
        seed = (struct.unpack_from("<Q", data, at)[0] + shift * _SEED_STEP) % 2**64
        struct.pack_into("<Q", data, at, seed)
        self.reseeded = True
        fresh = dataclasses.replace(storage, data=_twister(seed) if len(data) == _TWISTER_BYTES else bytes(data))
        return dataclasses.replace(saved, args=(fresh, *saved.args[1:]))


def _twister(seed: int) -> bytes:
    """The state that `torch.manual_seed` gives."""
    words = [seed % 2**32]
    for index in range(1, _TWISTER_WORDS):
        words.append((1812433253 * (words[-1] ^ words[-1] >> 30) + index) % 2**32)
    return struct.pack(f"<QiiQ{_TWISTER_WORDS}Q", seed, 1, 1, 0, *words).ljust(_TWISTER_BYTES, b"\0")
