"""Compares what two checkpoints say about their runs: steps, group settings, schedulers and averaged weights."""

import re
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from shardflow.checking.opening import Opened
from shardflow.checking.pairing import Pairing
from shardflow.checking.report import Difference, Tally
from shardflow.checking.saved_values import LOSS_SCALER, Saved, flattened, saved_values
from shardflow.checkpoint.leaves import dotted
from shardflow.checkpoint.model import Checkpoint
from shardflow.checkpoint.values import Record, as_json, as_number, same
from shardflow.formats.state_dict.data_loader import loader_ranks
from shardflow.formats.state_dict.training_state import step_of
from shardflow.text import some

_ROLE = "training state"
#: Values that say how a checkpoint is laid out, and which a reshape therefore rewrites.
_LAYOUT = re.compile(
    r"args\.(\w*parallel_size|world_size|padded_vocab_size|\w*ckpt_format)|checkpoint_version|content_metadata\..*"
)
_PER_DP_RANK = re.compile(r"dataloader\.(world_size|dp_rank_\d+)|train_state\.ntokens_seen")
_PER_GROUP = re.compile(r"lr_scheduler\.(base_lrs|_last_lr|lr_lambdas)")
_RANDOM = re.compile(r"(?i)(^|[^a-z])(rng|random_states?|rerun_state)([^a-z]|$)")


def compare_training_state(pairing: Pairing) -> None:
    """Plain values are compared here. Tensors are added to `pairing`."""
    sides, tally = pairing.sides, pairing.tally
    values = [saved_values(side.checkpoint) for side in sides]
    steps = [side.checkpoint.training.step for side in sides]
    if None not in steps and steps[0] != steps[1]:
        tally.differences.append(Difference("step", f"The step is {steps[0]} against {steps[1]}."))
        if [own["step"].value for own in values if "step" in own] == steps:
            del values[0]["step"], values[1]["step"]
    _compare_values(values, pairing, lambda key, _: _excuse(key, sides))
    _compare_other_ranks(pairing)
    _compare_settings(sides, tally)


def _excuse(key: str, sides: tuple[Opened, Opened]) -> str | None:
    """Why a value may differ between a checkpoint and a conversion of it."""
    if _LAYOUT.fullmatch(key):
        return "they differ, and only describe the layout"
    if _RANDOM.search(key) and sides[0].checkpoint.topology != sides[1].checkpoint.topology:
        return "they differ, as random states may between topologies"
    if _PER_DP_RANK.fullmatch(key) and loader_ranks(sides[0].checkpoint) != loader_ranks(sides[1].checkpoint):
        return "they differ, as torchtitan's data position and count of tokens do between data-parallel sizes"
    if _PER_GROUP.fullmatch(key) and len(sides[0].checkpoint.groups) != len(sides[1].checkpoint.groups):
        return "they have a value for each parameter group, and the numbers of groups differ"
    if key.startswith(f"{LOSS_SCALER}.") and any(side.is_result and not side.is_direct_result for side in sides):
        return "they differ, as a loss scaler does that has been through another format"
    return None


def _compare_other_ranks(pairing: Pairing) -> None:
    """A checkpoint's `values` are its first rank's. The others' have counterparts only at the same topology."""
    one, other = checkpoints = [side.checkpoint for side in pairing.sides]
    values = [flattened(checkpoint.training.other_ranks.items(), checkpoint.url) for checkpoint in checkpoints]
    is_alike = all(values) and (one.format, one.topology) == (other.format, other.topology)
    if is_alike or (one.training.ranks_keep_values and other.training.ranks_keep_values):
        excuse = "they differ, and a reshape deals the ranks' own values out anew"
        _compare_values(
            values, pairing, lambda key, saved: excuse if _RANDOM.search(key) or not saved.is_tensor else None
        )
        return
    for checkpoint, own in zip(checkpoints, values, strict=True):
        reason = f"only the first rank's training state in {checkpoint.url} has a counterpart"
        # One entry stands for all that a rank has under a key, since there may be thousands of ranks.
        tops: dict[str, bool] = defaultdict(bool)
        for key, saved in own.items():
            if saved != Saved(None):
                tops[".".join(key.split(".")[:2])] |= saved.is_tensor
        for top, holds_tensor in tops.items():
            pairing.tally.skip([top], reason, tensor=holds_tensor)
        if not own:
            pairing.tally.skip(map(dotted, checkpoint.training.differing), reason, tensor=True)


def _compare_values(
    values: list[dict[str, Saved]], pairing: Pairing, excuse: Callable[[str, Saved], str | None]
) -> None:
    first, second = values
    for key in sorted(first.keys() & second.keys()):
        _compare_value(key, first[key], second[key], pairing, excuse(key, first[key]))
    for at in (0, 1):
        _report_unmatched({key: saved for key, saved in values[at].items() if key not in values[1 - at]}, at, pairing)


def _compare_value(key: str, first: Saved, second: Saved, pairing: Pairing, excuse: str | None) -> None:
    if first.tensor and second.tensor and (first.is_tensor or second.is_tensor):
        pairing.add(key, _ROLE, first.tensor, second.tensor, excuse)
    elif first.is_tensor or second.is_tensor or not _are_equal(first.value, second.value):
        if excuse:
            pairing.tally.skip([key], excuse, tensor=first.is_tensor or second.is_tensor)
        else:
            shown = ["a tensor" if saved.is_tensor else _shown(saved.value) for saved in (first, second)]
            pairing.tally.differ(key, _ROLE, "differs" if shown[0] == shown[1] else f"is {' against '.join(shown)}")


def _are_equal(first: Any, second: Any) -> bool:
    """Formats store a count as an int, a float or a tensor, and a pair as a list or a tuple."""
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(map(_are_equal, first, second))
    left, right = as_number(first), as_number(second)
    return same(first, second) if left is None or right is None else left == right or same(left, right)


def _shown(value: Any) -> str:
    text = repr(as_json(value))
    return text if len(text) <= 60 else f"{text[:57]}..."


def _report_unmatched(values: dict[str, Saved], at: int, pairing: Pairing) -> None:
    """A tensor that only one side has is a difference, unless the other had no way or no reason to keep it."""
    side, other = pairing.sides[at], pairing.sides[1 - at]
    converted = (side.is_result or other.is_result) and side.checkpoint.format != other.checkpoint.format
    unreadable = side.checkpoint.optimizer_problem or other.checkpoint.optimizer_problem
    should_have = bool(other.checkpoint.training.values) and not (converted or unreadable)
    for key, saved in values.items():
        if saved.is_tensor and should_have and not _RANDOM.search(key):
            pairing.tally.differ(key, _ROLE, f"is only in {side.url}")
        elif saved.tensor or saved.value is not None:
            pairing.tally.skip([key], f"only {side.url} has them", tensor=saved.is_tensor)


def _compare_settings(sides: tuple[Opened, Opened], tally: Tally) -> None:
    settings = first, second = _settings(sides[0].model), _settings(sides[1].model)
    differing: dict[tuple[str, str], list[str]] = defaultdict(list)
    for name in sorted(first.keys() & second.keys()):
        for key in sorted(first[name].keys() & second[name].keys()):
            left, right = first[name][key], second[name][key]
            # An export keeps its settings as JSON, which has only a description of an object or of infinity.
            as_text = any(isinstance(value, str | dict) for value in (left, right))
            # Only Megatron's groups have a wd_mult.
            factors = {first[name].get("wd_mult"), second[name].get("wd_mult")}
            if key == "weight_decay" and factors == {0, None} and not _are_equal(left, right):
                tally.skip([key], "it differs for vectors and biases, which Megatron never decays", tensor=False)
            elif not _are_equal(left, right) and not (as_text and as_json(left) == as_json(right)):
                if _is_from_merged_groups(sides, key):
                    tally.skip([key], "the result has one parameter group in place of several", tensor=False)
                else:
                    differing[key, f"{_shown(left)} against {_shown(right)}"].append(name)
            elif isinstance(left, Record) != isinstance(right, Record) and as_text:
                tally.skip([key], "an export keeps only a description of such optimizer settings", tensor=False)
    tally.differences += [
        Difference(key, f"The optimizer's {key} is {values}, for {some(names, 3)}.", "optimizer")
        for (key, values), names in differing.items()
    ]
    for side, own, other in zip(sides, settings, settings[::-1], strict=True):
        keys = {key for name in own for key in own[name] if key not in other.get(name, ())}
        tally.skip(keys, f"only the optimizer in {side.url} has these settings and counts", tensor=False)


def _is_from_merged_groups(sides: tuple[Opened, Opened], key: str) -> bool:
    """Whether a conversion wrote one group, as verl has, whose setting is that of one of the source's groups."""
    source, result = sorted(sides, key=lambda side: side.is_result)
    if not result.is_result or len(result.model.groups) != 1 or len(source.model.groups) < 2:
        return False
    kept, *own = (group.settings or {} for group in (*result.model.groups, *source.model.groups))
    return key in kept and any(key in settings and _are_equal(settings[key], kept[key]) for settings in own)


def _settings(checkpoint: Checkpoint) -> dict[str, dict[str, Any]]:
    """Each parameter's group's settings, and its own single values, such as its step count."""
    # These list a group's members, and DeepSpeed names a group of experts after the expert-parallel size.
    ignored = {"params", "param_names", *(["name"] if checkpoint.experts.counts else [])}
    settings = {}
    for group in checkpoint.groups:
        shared = {key: value for key, value in (group.settings or {}).items() if key not in ignored}
        for name in group.names:
            own = checkpoint.scalars.get(name, {})
            own = own | {"step": step_of(checkpoint, group, name)} if "step" in own else own
            settings[name] = shared | own | {f"group's {key}": shared[key] for key in own if key in shared}
    return settings
