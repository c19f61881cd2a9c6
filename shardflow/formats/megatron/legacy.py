"""Reads `--ckpt-format torch`, which has a folder for each rank, and joins the ranks into `torch_dist`'s tensors."""

import functools
import itertools
import posixpath
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from shardflow.checkpoint.model import Checkpoint, Role, Tensor
from shardflow.checkpoint.values import as_view
from shardflow.containers.read_errors import refuse
from shardflow.containers.torch_zip.reader import open_archives
from shardflow.errors import CheckpointError, IncompleteCheckpointError, UnsupportedError
from shardflow.findings import Code, Finding
from shardflow.formats.megatron.architecture import expert_tp, read_architecture, size_of, stage_layers
from shardflow.formats.megatron.buckets import (
    MASTER,
    Placed,
    States,
    joined_buffers,
    place,
    require_proof,
    states_of,
    tensor_in,
)
from shardflow.formats.megatron.discovery import RANK_FOLDER, Files
from shardflow.formats.megatron.groups import has_no_decay
from shardflow.formats.megatron.keys import EMBEDDING, EXPERTS, EXTRA_STATE, OUTPUT, Box, Shape, parse_key, rank_boxes
from shardflow.formats.megatron.module_order import Parameter
from shardflow.formats.megatron.proof import OptimizerError, Prover
from shardflow.formats.megatron.saved import Saved
from shardflow.formats.megatron.slicing import Flat, join
from shardflow.storage.base import Entry, Store
from shardflow.text import natural_key, some
from shardflow.threads import in_parallel

_MODEL_FILE, _OPTIMIZER_FILE = "model_optim_rng.pt", "distrib_optim.pt"
_MODEL = re.compile(r"model[0-9]*")
_LAYER = re.compile(r"decoder\.layers\.([0-9]+)\.(.+)")
_SEQUENTIAL_EXPERT = re.compile(r"(.*)mlp\.experts\.local_experts\.(?P<expert>[0-9]+)\.(?P<name>.+)")
_GROUPED_EXPERT = re.compile(r"(.*)mlp\.experts\.(?P<name>linear_fc[12]\.(?:weight|bias))(?P<expert>[0-9]+)")
#: How the local spec renames its norms in `torch_dist`, unless the attention is MLA.
_NORMS = {
    "input_layernorm.": "self_attention.linear_qkv.layer_norm_",
    "pre_mlp_layernorm.": "mlp.linear_fc1.layer_norm_",
}


@dataclass
class _Rank:
    folder: str
    tp: int
    pp: int
    ep: int
    content: dict[str, Any]
    #: What its `distrib_optim.pt` holds.
    buffers: Any = None
    #: For each virtual stage, its parameters in the model's order.
    parameters: list[list[Parameter]] = field(default_factory=list)


def read_legacy(checkpoint: Checkpoint, root: Store, files: Files, weights_only: bool) -> Saved:
    folders = sorted(filter(RANK_FOLDER.fullmatch, files.listing.folders))
    listings = dict(
        zip(folders, in_parallel(lambda f: root.list_folder(posixpath.join(files.tag, f)), folders), strict=True)
    )

    def open_all(name: str, wanted: list[str]) -> dict[str, Any]:
        entries: dict[str, Entry] = {
            f: listings[f].files[name] for f in wanted if f in listings and name in listings[f].files
        }
        absent = [f"{root.url(posixpath.join(files.tag, f, name))} is missing." for f in wanted if f not in entries]
        refuse(absent, error=IncompleteCheckpointError)
        archives = open_archives(root, list(entries.values()), checkpoint.sources)
        for file in entries.values():
            checkpoint.account.drop_file(file.path, "it is a random state, opaque, or a copy of another rank's tensor")
        checkpoint.pickle_protocol = max([checkpoint.pickle_protocol, *(archive.protocol for archive in archives)])
        return {folder: archive.value for folder, archive in zip(entries, archives, strict=True)}

    contents = open_all(_MODEL_FILE, folders)
    first = contents[folders[0]]
    common = {key: value for key, value in first.items() if key != "rng_state" and not _MODEL.fullmatch(key)}
    saved = Saved(
        common, read_architecture(root, first.get("args"), files.side_files), optimizer=first.get("optimizer")
    )
    if not saved.architecture.get("num_layers") or "language_model" in first.get("model", ()):
        raise UnsupportedError(f"{checkpoint.url} has no `args`, or holds a model from before Megatron-Core.")
    places = _places(checkpoint.url, saved.architecture, folders)
    open_all(_MODEL_FILE, [folder for folder in places if folder not in contents])
    if others := [folder for folder in folders if contents[folder].get("iteration") != first.get("iteration")]:
        message = f"{checkpoint.url} mixes iterations: {some(others)} and {folders[0]} are of different ones."
        raise CheckpointError.of(Finding(Code.MIXED, message, "Restore the files of one save."))
    ranks = [_Rank(folder, *at, contents[folder]) for folder, at in places.items()]
    for rank in ranks:
        checkpoint.account.hold({"rng_state": rank.content.get("rng_state")})
    checkpoint.account.drop(["rng_state"], "only Megatron's legacy format can hold it, on the same ranks")
    _join_weights(checkpoint, saved, ranks)
    if saved.optimizer and weights_only:
        apart = [file.path for one in listings.values() if (file := one.files.get(_OPTIMIZER_FILE))]
        checkpoint.account.unopened = dict.fromkeys(["optimizer", *apart], True)
    elif saved.optimizer:
        saved.is_plain = not saved.architecture.get("use_distributed_optimizer")
        if not saved.is_plain and any(_OPTIMIZER_FILE in listing.files for listing in listings.values()):
            for rank, buffers in zip(ranks, open_all(_OPTIMIZER_FILE, list(places)).values(), strict=True):
                rank.buffers = buffers
        saved.find_states = functools.partial(_states, saved, ranks)
    return saved


def _places(url: str, architecture: Mapping[str, Any], folders: list[str]) -> dict[str, tuple[int, int, int]]:
    """Return the TP, PP and EP rank of each folder that the saved sizes call for."""
    tp, pp, ep = (size_of(architecture, axis) for axis in ("tensor", "pipeline", "expert"))
    if architecture.get("num_experts") and expert_tp(architecture) != tp:
        raise UnsupportedError(f"{url} splits its experts by another TP than the rest. Save it as torch_dist.")
    places = {
        f"mp_rank_{t:02}" + f"_{p:03}" * (pp > 1) + f"_{e:03}" * (ep > 1): (t, p, e)
        for p, e, t in itertools.product(range(pp), range(ep), range(tp))
    }
    if strays := [folder for folder in folders if folder not in places]:
        message = f"{url} was saved at TP {tp}, PP {pp} and EP {ep}, but also holds {some(strays)}."
        raise CheckpointError.of(Finding(Code.MIXED, message, "Restore the files of one save."))
    return places


def _global_key(
    name: str, layers: range, rank: _Rank, architecture: Mapping[str, Any], local: bool
) -> tuple[str, Shape]:
    """Return a rank's tensor's `torch_dist` key, and its index along the stacked axes."""
    index: Shape = ()
    if match := _SEQUENTIAL_EXPERT.fullmatch(name) or _GROUPED_EXPERT.fullmatch(name):
        held = architecture["num_experts"] // size_of(architecture, "expert")
        name, index = f"{match[1]}{EXPERTS}{match['name']}", (rank.ep * held + int(match["expert"]),)
    elif "mlp.experts." in name:
        raise UnsupportedError(f"{name} holds experts in a layout that is not supported. Save it as torch_dist.")
    for old, new in _NORMS.items() if local else ():
        name = name.replace(old, new)
    if match := _LAYER.fullmatch(name):
        layer, frequency = layers[int(match[1])], architecture.get("moe_layer_freq") or 1
        if frequency == 1 and not architecture.get("hetereogenous_dist_checkpoint"):
            return f"decoder.layers.{match[2]}", (layer, *index)
        return f"decoder.layers.{layer}.{match[2]}", index
    return EMBEDDING if name == OUTPUT and not architecture["untie_embeddings_and_output_weights"] else name, index


def _join_weights(checkpoint: Checkpoint, saved: Saved, ranks: list[_Rank]) -> None:
    architecture = saved.architecture
    tp, pp = size_of(architecture, "tensor"), size_of(architecture, "pipeline")
    stages, shapes, held = stage_layers(architecture, architecture["num_layers"]), dict[str, Shape](), []
    for rank in ranks:
        for chunk, model in enumerate(sorted(filter(_MODEL.fullmatch, rank.content), key=natural_key)):
            names = rank.content[model]
            local = not architecture.get("multi_latent_attention") and any("input_layernorm" in name for name in names)
            rank.parameters.append([])
            for name, tensor in _tensors(checkpoint, names):
                key, index = _global_key(name, stages[chunk * pp + rank.pp], rank, architecture, local)
                parsed = parse_key(key)
                ways = 1 if parsed.split_axis is None or _is_whole(key, tensor, architecture) else tp
                stacked = (architecture["num_layers"],) * parsed.stacks_layers
                stacked += (architecture.get("num_experts"),) * parsed.is_expert
                shape = (*stacked, *(n * ways if at == parsed.split_axis else n for at, n in enumerate(tensor.shape)))
                if shapes.setdefault(key, shape) != shape:
                    raise CheckpointError(f"The ranks of {checkpoint.url} disagree on the shape of {key}.")
                held.append((rank, chunk, key, index, ways, tensor))
    pieces: dict[Box, Tensor] = {}
    copies: dict[Parameter, list[Tensor]] = {}
    for rank, chunk, key, index, ways, tensor in held:
        boxes = rank_boxes(key, shapes, index, rank.tp % ways, ways)
        if boxes[0] not in pieces:
            pieces |= Flat.of(tensor).boxes(0, boxes)
        if not parse_key(key).is_buffer:
            rank.parameters[chunk].append(boxes)
        if ways < tp and (rank.ep == 0 or parse_key(key).is_expert):
            copies.setdefault(boxes, []).append(Tensor(key, Role.WEIGHT, tensor.dtype, tensor.shape, tensor.pieces))
    saved.weights = join(pieces, shapes)
    # Whatever has no known split is taken for a copy, and that is checked by value before a conversion.
    checkpoint.replicas = [tensors for tensors in copies.values() if len(tensors) > 1]


def _tensors(checkpoint: Checkpoint, model: Mapping[str, Any]) -> Iterator[tuple[str, Tensor]]:
    warning = f"The `{EXTRA_STATE}` of {checkpoint.url}, such as FP8's scaling history, is not carried."
    for name, value in model.items():
        if not name.endswith(EXTRA_STATE) and (tensor := tensor_in(value, name)):
            yield name, tensor
        elif (
            value is not None
            and not ((view := as_view(value)) and not view.numel)
            and warning not in checkpoint.warnings
        ):
            checkpoint.warnings.append(warning)


def _is_whole(key: str, tensor: Tensor, architecture: Mapping[str, Any]) -> bool:
    if not parse_key(key).is_down_projection:
        return False
    latent = architecture["kv_lora_rank"] + architecture["qk_pos_emb_head_dim"]
    return bool(tensor.shape[0] == (latent if "linear_kv" in key else architecture["q_lora_rank"]))


def _states(saved: Saved, ranks: list[_Rank], prover: Prover) -> States:
    placed: list[Placed] = []
    for rank in ranks:
        optimizers = rank.content["optimizer"] if saved.is_plain else rank.buffers
        if optimizers is None:
            raise OptimizerError(f"{rank.folder} has no {_OPTIMIZER_FILE}")
        chain = optimizers if isinstance(optimizers, list) else [optimizers]
        for number, optimizer in enumerate(chain):  # A second optimizer has the experts.
            own = [
                [boxes for boxes in chunk if len(chain) == 1 or parse_key(boxes[0].key).is_expert == bool(number)]
                for chunk in rank.parameters
            ]
            if saved.is_plain:
                placed += _in_groups(saved, [boxes for chunk in own for boxes in chunk], optimizer)
            elif optimizer is not None:
                placed += _in_buffers(saved, own, optimizer, prover)
    states = states_of(placed)
    require_proof(states, prover)
    return states


def _in_buffers(saved: Saved, chunks: list[list[Parameter]], optimizer: Any, prover: Prover) -> list[Placed]:
    expected: dict[tuple[int, str], list[Parameter]] = {}
    for number, chunk in enumerate(chunks):
        for boxes in chunk:
            expected.setdefault((number, saved.weights[boxes[0].key].dtype), []).append(boxes)
    buffers = joined_buffers(optimizer)
    if len(buffers) != len(expected):
        raise OptimizerError(f"a rank has {len(buffers)} buffers, where its model makes {len(expected)}")
    return [one for held, buffer in zip(expected.values(), buffers, strict=True) for one in place(held, buffer, prover)]


def _in_groups(saved: Saved, parameters: list[Parameter], optimizer: Mapping[str, Any]) -> Iterator[Placed]:
    """Without the distributed optimizer, each group numbers its parameters in the model's order."""
    if "fp32_from_fp16_params" not in optimizer:
        raise OptimizerError("it has neither names nor masters, so nothing can prove which state is whose")
    inner = optimizer["optimizer"]
    for group, masters in zip(inner["param_groups"], optimizer["fp32_from_fp16_params"], strict=True):
        members = [
            boxes
            for boxes in parameters
            if has_no_decay(boxes[0].key, len(boxes[0].sizes), saved.architecture) == (group.get("wd_mult") == 0)
        ]
        if not len(members) == len(masters) == len(group["params"]):
            raise OptimizerError("its groups are not the usual ones, or some parameters were frozen")
        for boxes, master, number in zip(members, masters, group["params"], strict=True):
            values = {MASTER: master} | {k: v for k, v in inner["state"].get(number, {}).items() if k != "step"}
            yield Placed(boxes, {kind: Flat.of(t) for kind, v in values.items() if (t := tensor_in(v, kind))}, 0)
