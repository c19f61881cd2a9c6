"""Reads a Megatron checkpoint into the model, under `torch_dist`'s keys and global shapes."""

from dataclasses import replace as with_fields
from typing import Any

from msgspec.structs import replace

from shardflow.checkpoint.experts import Experts
from shardflow.checkpoint.model import Checkpoint, Role, SourceFile, Sources
from shardflow.checkpoint.topology import Topology
from shardflow.containers.stored import add_leaves
from shardflow.errors import CheckpointError, UsageError
from shardflow.formats.megatron.architecture import padded_rows, size_of
from shardflow.formats.megatron.buckets import MASTER
from shardflow.formats.megatron.discovery import Files
from shardflow.formats.megatron.groups import add_groups, find_all
from shardflow.formats.megatron.keys import EXPERTS, count_experts, parse_key
from shardflow.formats.megatron.legacy import read_legacy
from shardflow.formats.megatron.proof import OptimizerError, Prover
from shardflow.formats.megatron.saved import Saved
from shardflow.formats.megatron.slicing import join
from shardflow.formats.megatron.torch_dist import read_torch_dist
from shardflow.formats.options import ReadOptions
from shardflow.storage.base import Store


def read_checkpoint(root: Store, files: Files, options: ReadOptions) -> Checkpoint[Saved]:
    checkpoint: Checkpoint[Any] = Checkpoint(
        format="megatron", url=root.url(files.tag), tag=files.tag, sources=Sources([], []), native=None
    )
    weights_only = options.weights_only or options.reading.working_weights
    saved = (read_legacy if files.is_legacy else read_torch_dist)(checkpoint, root, files, weights_only)
    if not saved.weights:
        raise CheckpointError(f"{checkpoint.url} holds no weights.")
    checkpoint.native, checkpoint.architecture, checkpoint.has_model_order = saved, saved.architecture, False
    checkpoint.side_files = [SourceFile(file.path, file.size, file.version) for file in files.side_files]
    for key, tensor in saved.weights.items():
        checkpoint.add(replace(tensor, name=key, role=Role.BUFFER if parse_key(key).is_buffer else Role.WEIGHT))
    _add_run(checkpoint, saved)
    _add_vocabulary(checkpoint, options.reading.vocab_size)
    try:
        return _with_optimizer(checkpoint, root)
    except OptimizerError as error:
        records = (record.name for file in checkpoint.sources.files for record in file.checksums)
        unused = (name for name in records if "optimizer." in name)
        checkpoint.account.dropped |= dict.fromkeys(unused, "the optimizer cannot be used")
        checkpoint.optimizer_problem = (
            f"The optimizer in {checkpoint.url} cannot be used: {str(error).rstrip('.')}.\nThe weights alone can: "
            "export without --with-optimizer, or reshape with --format-setting weights_only=true."
        )
        return checkpoint


def _add_run(checkpoint: Checkpoint[Saved], saved: Saved) -> None:
    architecture, training, common = saved.architecture, checkpoint.training, saved.common
    pp, tp, ep = (size_of(architecture, axis) for axis in ("pipeline", "tensor", "expert"))
    checkpoint.topology = Topology(pp, tp, int(architecture.get("data_parallel_size") or 1))
    if experts := count_experts({key: tensor.shape for key, tensor in saved.weights.items()}):
        checkpoint.experts = Experts({EXPERTS: experts}, {EXPERTS: ep})
    named = int(checkpoint.tag[5:]) if checkpoint.tag.startswith("iter_") and checkpoint.tag[5:].isdigit() else None
    step = common.get("iteration", common.get("global_step", named))
    training.step = step if type(step) is int and checkpoint.tag != "release" else None
    training.global_batch = architecture.get("global_batch_size")
    training.sharding_stage = 1
    training.precision = checkpoint.precision  # That of the weights, since no master is added yet.
    values: dict[str, Any] = {key: common[key] for key in ("iteration", "opt_param_scheduler") if key in common}
    if "consumed_train_samples" in architecture:
        values["consumed_train_samples"] = architecture["consumed_train_samples"]
    add_leaves(training.values, (), values)
    training.not_portable.append("Megatron's random state")
    if any(find_all(saved.optimizer, "grad_scaler")):
        training.not_portable.append("Megatron's loss scaler")


def _add_vocabulary(checkpoint: Checkpoint[Saved], given: int | None) -> None:
    architecture = checkpoint.architecture
    rows = {key: tensor.shape[0] for key, tensor in checkpoint.native.weights.items() if parse_key(key).is_vocabulary}
    stored, size = min(rows.values(), default=0), given or architecture.get("vocab_size")
    if given and given > stored:
        raise UsageError(f"--vocab-size is {given:,}, but the embedding in {checkpoint.url} has {stored:,} rows.")
    # Most tokenizers ignore a job's --vocab-size, so it is believed only if it explains the padding.
    if size and not given and stored not in (size, padded_rows(architecture, size, checkpoint.topology.tp)):
        checkpoint.warnings.append(
            f"The vocab_size {size:,} in {checkpoint.url} does not explain its {stored:,} embedding rows, so all are "
            "kept. Pass --vocab-size to remove the padding."
        )
        size = architecture["vocab_size"] = None
    if size:
        architecture["vocab_size"] = size
        checkpoint.unpadded_rows = {key: size for key, count in rows.items() if count > size}


def _with_optimizer(weights: Checkpoint[Saved], root: Store) -> Checkpoint[Saved]:
    """Return a checkpoint with the optimizer too. `weights` is left as it is, for when that cannot be used."""
    saved = weights.native
    if saved.find_states is None:
        return weights
    shapes = {key: tensor.shape for key, tensor in saved.weights.items()}
    try:
        states = {
            kind: join(boxes, shapes)
            for kind, boxes in saved.find_states(Prover(weights.sources, root, saved.weights)).items()
        }
    except CheckpointError as error:
        raise OptimizerError(str(error)) from None
    masters = states.pop(MASTER, {})
    trained = {key for tensors in (masters, *states.values()) for key in tensors}
    checkpoint = with_fields(weights, tensors={}, scalars={})
    for tensor in weights.tensors.values():
        frozen = tensor.role is Role.WEIGHT and tensor.name not in trained
        checkpoint.add(replace(tensor, role=Role.FROZEN) if frozen else tensor)
    for key in (key for key in saved.weights if key in trained):
        master = masters.get(key, saved.weights[key])  # A weight in fp32 needs no master.
        if key not in masters and master.dtype != "float32":
            raise OptimizerError(f"it has no master for {key}")
        checkpoint.add(replace(master, name=key, role=Role.MASTER))
        for kind, tensors in states.items():
            if key not in tensors:
                raise OptimizerError(f"it has no {kind} for {key}")
            checkpoint.add(replace(tensors[key], name=key, role=Role.STATE, state=kind))
    add_groups(checkpoint, saved.optimizer)
    return checkpoint
