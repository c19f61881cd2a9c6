"""Sorts a nested state dict into the model, the optimizer and the rest, and fills in the checkpoint."""

import re
from collections.abc import Iterable

from shardflow.checkpoint.leaves import Leaf, Leaves, dotted, nested
from shardflow.checkpoint.model import Checkpoint
from shardflow.checkpoint.training import architecture_in
from shardflow.checkpoint.values import Global, Record, as_number
from shardflow.containers.stored import Stored
from shardflow.errors import CheckpointError, UnsupportedError
from shardflow.formats.state_dict.optimizer import read_optimizer
from shardflow.formats.state_dict.param_groups import GivenGroups
from shardflow.options.formats import Reading
from shardflow.text import some

#: What frameworks call the model's state dict, the likeliest first.
MODEL_KEYS = ("model", "state_dict", "model_state_dict", "model_state", "module", "net")
_MAX_MODEL_DEPTH = 3
_OPTIMIZER = re.compile(r"(chained_\d+\.)?optim(izer)?s?(_states?)?(_dict)?(?=\.)")
#: In a flat state dict, what tells an optimizer's keys from those of a module of that name.
_FLAT_STATE = re.compile(r"\.(state|distributed|param_state)\.")
_TRAINING_STATE = re.compile(r"(lr_)?schedulers?|train_state|data_?loader|(grad_)?scaler|rng(_states?)?|rerun_state.*")
#: A dict of this name, beside a model that has no key of its own, is a second copy of it or its optimizer's.
_BESIDE_MODEL = re.compile(r"(.*_)?(ema|swa|averaged|shadow|optim|optimizers?)(_.*)?", re.IGNORECASE)
#: Wherever these stand in a key, it is an optimizer's moment or flat buffer, or the state of a random generator.
_NOT_A_WEIGHT = re.compile(
    r"(?<![^./])((max_)?exp_avg(_sq)?|momentum_buffer|fp32_(param|flat_groups)|gbuf_idx_\d+"
    r"|(\w+_)?(rng|random)_states?(_\d+)?)(?![^./])"
)
#: One rank's piece of a value that only its framework can join.
_PIECE = re.compile(r"/shard_[0-9.]+_[0-9.]+")
_STEP_KEYS = ("global_steps", "global_step", "step", "train_state.step", "iteration")


def sort_state(
    checkpoint: Checkpoint, leaves: Leaves, reading: Reading, given: GivenGroups | None, with_fused: bool = True
) -> bool:
    """Fill in `module`, the optimizer and `training`. Return whether an optimizer was saved, even an unreadable one."""
    checkpoint.account.hold({key: leaf.value for key, leaf in leaves.items()})
    take_all = reading.source_model_prefix == "" and reading.source_optimizer_prefix is None
    optimizers = [] if take_all else _optimizer_prefixes(leaves)
    if reading.source_optimizer_prefix is not None:
        optimizers = [_existing(checkpoint.url, leaves, reading.source_optimizer_prefix, "--source-optimizer-prefix")]
    rest = {key: leaf for key, leaf in leaves.items() if not key.startswith(tuple(optimizers))}
    if reading.source_model_prefix is None:
        prefix = _model_prefix(rest) or _prefix_of_parameters(leaves, rest, optimizers)
    else:
        prefix = _existing(checkpoint.url, leaves, reading.source_model_prefix, "--source-model-prefix")
    beside = set() if prefix or take_all else _beside_model(checkpoint.url, rest)
    for key, (_, value) in rest.items():
        if prefix:
            belongs = key.startswith(prefix)
        elif isinstance(value, Stored) or _is_other_tensor(value):
            belongs = key not in beside
        else:
            belongs = key.endswith("_extra_state")
        if belongs:
            checkpoint.module[key.removeprefix(prefix)] = value
    _check_module(checkpoint, leaves)

    used = {prefix + name for name in checkpoint.module}
    if len(optimizers) > 1:
        checkpoint.optimizer_problem = (
            f"{checkpoint.url} holds {len(optimizers)} optimizers. "
            f"Pick one with --source-optimizer-prefix: {some(name[:-1] for name in optimizers)}."
        )
    elif optimizers:
        saved = {key.removeprefix(optimizers[0]): leaf.value for key, leaf in leaves.items() if key not in rest}
        if read_optimizer(checkpoint, saved, given, with_fused):
            used |= leaves.keys() - rest.keys()
    values = checkpoint.training.values = {key: leaf for key, leaf in leaves.items() if key not in used}
    _note_other_tensors(checkpoint, prefix, (leaf for key, leaf in values.items() if key in rest))
    args = {key: leaf for key, leaf in values.items() if leaf.path[:1] == ("args",)}
    checkpoint.architecture = architecture_in(nested(args).get("args"))
    checkpoint.training.step = step_in(values)
    return bool(optimizers)


def is_training_state(key: str) -> bool:
    return bool(_TRAINING_STATE.fullmatch(key) or _NOT_A_WEIGHT.search(key))


def _beside_model(url: str, leaves: Leaves) -> set[str]:
    """Return the keys that are not the model's, in a state dict that does not keep its model under one key."""
    if pieces := [key for key in leaves if _PIECE.search(key)]:
        raise UnsupportedError(
            f"{url} has keys that look like single ranks' pieces of a framework's own state: {some(pieces, 3)}.\n"
            "Nothing shows which tensors are the model's. If one key holds all of it, give it as --source-model-prefix."
        )
    beside = {
        key
        for key, (path, _) in leaves.items()
        if _NOT_A_WEIGHT.search(key) or (len(path) > 1 and _TRAINING_STATE.fullmatch(str(path[0])))
    }
    tensors = {key: leaf.path for key, leaf in leaves.items() if isinstance(leaf.value, Stored) and key not in beside}
    flat = {key for key, path in tensors.items() if len(path) == 1 and "." in key}
    copies = {path[0] for path in tensors.values() if flat.intersection(path[1:]) and len(flat) > 1}
    others = {
        key
        for key, path in tensors.items()
        if path[1:] and (path[0] in copies or _BESIDE_MODEL.fullmatch(str(path[0])))
    }
    return beside | others if len(others) < len(tensors) else beside


def step_in(values: Leaves) -> int | None:
    """Return the count of training steps, if the values have it under one of the usual keys."""
    saved = (values[key].value for key in _STEP_KEYS if key in values)
    numbers = (as_number(value.record if isinstance(value, Stored) else value) for value in saved)
    return next((number for number in numbers if type(number) is int and number >= 0), None)


def _existing(url: str, leaves: Leaves, given: str, option: str) -> str:
    prefix = f"{given.strip().strip('.')}.".removeprefix(".")
    if not any(key.startswith(prefix) for key in leaves):
        tops = dict.fromkeys(".".join(key.split(".")[:2]) for key in leaves)
        raise CheckpointError(f"{option}: {url} has no key under {given!r}. It has: {some(tops, 12)}.")
    return prefix


def _optimizer_prefixes(leaves: Leaves) -> list[str]:
    """Find optimizers by their `param_groups`, or else by name, since Megatron-Core keeps those in another file."""
    by_groups = dict.fromkeys(
        key[: match.start() + 1] for key in leaves if (match := re.search(r"\.param_groups(\.|$)", key))
    )
    by_name = dict.fromkeys(
        f"{match[0]}."
        for key, leaf in leaves.items()
        if (match := _OPTIMIZER.match(key)) and (len(leaf.path) > 1 or _FLAT_STATE.match(key, match.end()))
    )
    return [*by_groups, *(name for name in by_name if not any(known.startswith(name) for known in by_groups))]


def _model_prefix(leaves: Leaves) -> str:
    """Find the nested dict that holds the model. In a flat state dict, `model.` is only a part of the names."""
    paths = [leaf.path for leaf in leaves.values() if isinstance(leaf.value, Stored)]
    parts = {path[0] for path in paths if len(path) > 1 and not _TRAINING_STATE.fullmatch(str(path[0]))}
    # Beside a decoder, `encoder.model` is a part of the model and not all of it.
    for depth in range(1, (_MAX_MODEL_DEPTH if len(parts) < 2 else 1) + 1):
        found = {path[:depth] for path in paths if len(path) > depth}
        for key in MODEL_KEYS:
            if named := [path for path in found if path[-1] == key]:
                return f"{dotted(named[0])}." if len(named) == 1 else ""
    return ""


def _prefix_of_parameters(leaves: Leaves, rest: Leaves, optimizers: list[str]) -> str:
    """Find the model as the only nested dict that has all the names that the optimizer lists."""
    listed = leaves.get(f"{optimizers[0]}param_groups.0.params") if len(optimizers) == 1 else None
    names = listed.value if listed and isinstance(listed.value, list) else []
    if not names or not all(isinstance(name, str) for name in names) or names[0] in rest:
        return ""
    prefixes = (f"{dotted(path[:-1])}." for path, _ in rest.values() if path[-1] == names[0])
    found = [prefix for prefix in prefixes if all(prefix + name in rest for name in names)]
    return found[0] if len(found) == 1 else ""


def _is_other_tensor(value: object) -> bool:
    """Return whether a value is a sparse, quantized, meta or lazily conjugated tensor, or of a subclass."""
    factory = value.factory if isinstance(value, Record) else None
    return isinstance(factory, Global) and factory.module.startswith("torch") and factory.name.startswith("_rebuild")


def _check_module(checkpoint: Checkpoint, leaves: Leaves) -> None:
    module = checkpoint.module
    if others := [name for name, value in module.items() if _is_other_tensor(value)]:
        raise UnsupportedError(
            f"{checkpoint.url} holds tensors that are not plain dense ones: {some(others)}.\n"
            "Sparse, quantized, meta and conjugated tensors, and subclasses such as DTensor, cannot be read. "
            "Convert them and save again."
        )
    if not any(isinstance(value, Stored) for value in module.values()):
        tops = dict.fromkeys(str(leaf.path[0]) for leaf in leaves.values())
        raise UnsupportedError(
            f"{checkpoint.url} holds no model's tensors{f', only: {some(tops)}' if tops else ''}.\n"
            "If they are under a key that shardflow took for something else, name it with --source-model-prefix."
        )
    if values := [name for name, value in module.items() if value is not None and not isinstance(value, Stored)]:
        checkpoint.warnings.append(
            f"These entries of the state dict are not tensors: {some(values)}. "
            "A reshape carries them; an export leaves them out."
        )


def _note_other_tensors(checkpoint: Checkpoint, prefix: str, leaves: Iterable[Leaf]) -> None:
    tops = dict.fromkeys(
        str(path[0])
        for path, value in leaves
        if isinstance(value, Stored) and value.shape
        if not _TRAINING_STATE.fullmatch(str(path[0])) or str(path[-1]).endswith(("weight", "bias"))
    )
    if tops:
        where = f"The model is read from {prefix[:-1]!r}" if prefix else "Training state is not part of the model"
        checkpoint.warnings.append(
            f"{where}. An export leaves out the other tensors, under {some(tops)}; "
            "--source-model-prefix picks another key, and '' takes them all."
        )
