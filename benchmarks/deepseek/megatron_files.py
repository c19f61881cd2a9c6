"""Saves the model in sparse files as a Megatron job at EP 64 would, with its optimizer as `dp_reshardable`.

shardflow proves where each master lies by comparing both of its ends with its weight's, so those ends hold values.
"""

import contextlib
import itertools
import json
import math
import pickle
from argparse import Namespace
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint import metadata as md
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.distributed.checkpoint.planner import SavePlan, TensorWriteData, WriteItem, WriteItemType

from benchmarks.deepseek.model import Model, Parameter, Shape
from benchmarks.sparse_archives import SparseArchives

#: Of each pipeline stage. They share out the experts, and the other parameters' optimizer state.
RANKS = 64
_END = 256
_STEP = 1000


class _Ends:
    """Other values for both ends of each of a parameter's parts, by their offsets in elements."""

    def __init__(self) -> None:
        values = torch.randn(1 << 20, generator=torch.Generator().manual_seed(0))
        self._bytes = {4: values.numpy().tobytes(), 2: values.bfloat16().view(torch.int16).numpy().tobytes()}
        self._numbers: dict[str, int] = {}

    def of(self, name: str, shape: Shape, item_bytes: int) -> dict[int, bytes]:
        first = self._numbers.setdefault(name, len(self._numbers)) * item_bytes
        return dict.fromkeys((0, math.prod(shape) - _END), self._bytes[item_bytes][first : first + _END * item_bytes])


class _Rank:
    """Adds to one rank's data file, and to the metadata of all."""

    def __init__(self, file: SparseArchives, name: str, metadata: md.Metadata) -> None:
        self._file, self._name, self._metadata, self._plan = file, name, metadata, SavePlan([])
        metadata.all_local_plans.append(self._plan)

    def add_chunk(
        self, key: str, dtype: torch.dtype, shape: Shape, corner: Shape, sizes: Shape, data: Mapping[int, bytes]
    ) -> None:
        properties, chunk = md.TensorProperties(dtype), md.ChunkStorageMetadata(torch.Size(corner), torch.Size(sizes))
        entry = md.TensorStorageMetadata(properties, torch.Size(shape), [])
        self._metadata.state_dict_metadata.setdefault(key, entry).chunks.append(chunk)
        place = self._file.add(dtype, sizes, {at * dtype.itemsize: content for at, content in data.items()})
        self._metadata.storage_data[md.MetadataIndex(key, corner)] = _StorageInfo(self._name, *place)
        described = TensorWriteData(chunk, properties, entry.size)
        self._plan.items.append(WriteItem(md.MetadataIndex(key, corner), WriteItemType.SHARD, tensor_data=described))

    def add_object(self, key: str, value: Any) -> None:
        self._metadata.state_dict_metadata[key] = md.BytesStorageMetadata()
        self._metadata.storage_data[md.MetadataIndex(key)] = _StorageInfo(self._name, *self._file.add_value([value]))
        self._plan.items.append(WriteItem(md.MetadataIndex(key), WriteItemType.BYTE_IO))


def _add_weight(rank: _Rank, one: Parameter, model: Model, ends: _Ends) -> None:
    (rows, *rest), stacked = one.shape, one.expert is not None
    shape = (*[model.experts] * stacked, rows * len(one.parts), *rest)
    for number, name in enumerate(one.parts):
        corner, sizes = (*[one.expert] * stacked, number * rows, *(0 for _ in rest)), (*[1] * stacked, *one.shape)
        dtype, data = (torch.float32, {}) if one.is_buffer else (torch.bfloat16, ends.of(name, one.shape, 2))
        rank.add_chunk(one.key, dtype, shape, corner, sizes, data)
    if one.is_linear:
        shard = f"{one.expert}_{model.experts}" if stacked else "0_1"
        rank.add_object(f"{one.key.removesuffix('weight')}_extra_state/shard_{shard}", None)


def _add_buffer(ranks: Sequence[_Rank], chained: int, group: int, held: Sequence[Parameter], ends: _Ends) -> None:
    """One bucket has the parameters in reverse order, and `ranks` share it evenly. No parameter needs padding."""
    prefix = f"chained_{chained}.optimizer.distributed.dp_group_idx_{group}"
    bucket = f"{prefix}.gbuf_idx_0.dtype_(torch.bfloat16, torch.float32).bucket_idx_0"
    edges = list(itertools.accumulate((len(one.parts) * math.prod(one.shape) for one in held[::-1]), initial=0))
    share = -(-edges[-1] // (128 * len(ranks))) * 128
    for one, (start, stop) in zip(held[::-1], itertools.pairwise(edges), strict=True):
        masters = {
            start + number * math.prod(one.shape) + at: content
            for number, name in enumerate(one.parts)
            for at, content in ends.of(name, one.shape, 4).items()
        }
        for rank in range(start // share, -(-stop // share)):
            low, high = max(start, rank * share), min(stop, (rank + 1) * share)
            within = {
                max(at - low, 0): content[4 * max(low - at, 0) : 4 * (high - at)]
                for at, content in masters.items()
                if low - _END < at < high
            }
            for kind, data in (("param", within), ("exp_avg", {}), ("exp_avg_sq", {})):
                ranks[rank].add_chunk(f"{bucket}.{kind}", torch.float32, (edges[-1],), (low,), (high - low,), data)
    adam = {"lr": 1e-4, "max_lr": 2e-4, "min_lr": 2e-5, "lr_mult": 1.0, "betas": (0.9, 0.95), "eps": 1e-8}
    adam |= {"step": _STEP, "is_expert_parallel": bool(chained), "is_decoupled_lr": False}
    groups = [adam | {"wd_mult": factor, "weight_decay": 0.1 * factor} for factor in (1.0, 0.0)[: 2 - chained]]
    ranks[0].add_object(f"{prefix}.optimizer/shard_0_1", {"param_groups": groups})


def save_megatron(root: Path, model: Model, starts: Sequence[int]) -> Path:
    """`starts` has the first layer of each pipeline stage."""
    folder, stages = root / f"iter_{_STEP:07}", [range(*two) for two in itertools.pairwise((*starts, model.layers))]
    folder.mkdir(parents=True)
    metadata, ends = md.Metadata({}, None, {}), _Ends()
    metadata.all_local_plans = []
    for stage, layers in enumerate(stages):
        with contextlib.ExitStack() as stack:
            names = [f"__{stage * RANKS + rank}_0.distcp" for rank in range(RANKS)]
            ranks = [_Rank(stack.enter_context(SparseArchives(folder / name)), name, metadata) for name in names]
            shared, own = [], [[] for _ in ranks]
            for number, one in enumerate(model.parameters(layers)):
                rank = number % RANKS if one.expert is None else one.expert * RANKS // model.experts
                _add_weight(ranks[rank], one, model, ends)
                (shared if one.expert is None else own[rank]).extend([] if one.is_buffer else [one])
            _add_buffer(ranks, 0, stage, shared, ends)
            for rank in filter(own.__getitem__, range(RANKS)):
                _add_buffer([ranks[rank]], 1, stage * RANKS + rank, own[rank], ends)
    layout = "E" + "|".join("t" * len(layers) for layers in stages) + "L"
    args = Namespace(
        **model.megatron_args(), pipeline_model_parallel_size=len(stages), pipeline_model_parallel_layout=layout,
        tensor_model_parallel_size=1, expert_model_parallel_size=RANKS, data_parallel_size=RANKS,
        use_distributed_optimizer=True, global_batch_size=4096, consumed_train_samples=4096 * _STEP,
    )  # fmt: skip
    common = {"args": args, "iteration": _STEP, "checkpoint_version": 3.0}
    torch.save(common | {"content_metadata": {"distrib_optim_sharding_type": "dp_reshardable"}}, folder / "common.pt")
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))
    (folder / "metadata.json").write_text(json.dumps({"sharded_backend": "torch_dist", "sharded_backend_version": 1}))
    (root / "latest_checkpointed_iteration.txt").write_text(str(_STEP))
    return root
