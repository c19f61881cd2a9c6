"""What a state dict does not record: which names are tied, and which tensors are frozen or buffers."""

import fnmatch
import math
from collections.abc import Hashable, Mapping, Sequence

from shardflow.checkpoint.dtypes import itemsize
from shardflow.checkpoint.model import Checkpoint, Role, Sources
from shardflow.containers.stored import Stored
from shardflow.errors import CheckpointError
from shardflow.formats.sampling import SAMPLE_BYTES, sample
from shardflow.formats.state_dict.fused import weights_of
from shardflow.formats.state_dict.groups import regroup
from shardflow.formats.state_dict.param_groups import GivenGroups
from shardflow.formats.state_dict.placeholders import find_placeholders
from shardflow.options.formats import Reading
from shardflow.storage.base import Store
from shardflow.text import some
from shardflow.threads import REQUESTS_AT_ONCE, in_parallel

#: torch's norm layers keep the first two, and rotary embeddings the third.
_BUFFER_ENDINGS = ("running_mean", "running_var", "inv_freq", "_extra_state")


def add_model(
    checkpoint: Checkpoint, reading: Reading, root: Store, recorded: Mapping[str, Role], given: GivenGroups | None
) -> None:
    """Add the model's tensors, ahead of the optimizer's. `recorded` has the roles that the files give."""
    stored = {name: value for name, value in checkpoint.module.items() if isinstance(value, Stored)}
    roles = dict(recorded)
    for option, patterns, role in (
        ("--frozen", reading.frozen, Role.FROZEN),
        ("--buffers", reading.buffers, Role.BUFFER),
    ):
        roles |= dict.fromkeys(_matching(checkpoint, option, patterns, list(stored)), role)
    with_state = {tensor.name for tensor in checkpoint.with_role(Role.STATE)}
    with_state |= {name for name, scalars in checkpoint.scalars.items() if scalars}
    with_state = {part for name in with_state for part in weights_of(name, stored)}
    if trained := [name for name in roles if name in with_state]:
        raise CheckpointError(
            f"{checkpoint.url} has optimizer state for {some(trained)}, so they are neither frozen nor buffers."
        )
    held = {name for group in checkpoint.groups for name in group.names if name not in roles}
    _tie(checkpoint, reading, root, stored, with_state or held)  # Plain SGD keeps no state.
    for group in checkpoint.groups:
        group.names = [name for name in group.names if name not in roles and name not in checkpoint.aliases]
    masters = {name for group in checkpoint.groups for name in group.names}
    checkpoint.scalars = {name: scalars for name, scalars in checkpoint.scalars.items() if name in masters}
    unsplit = [stored[name] for name in masters if name in stored]  # A fused weight is gathered before it is split.
    all_sharded = any(one.sharded for one in unsplit) and all(one.sharded or one.shape[:1] <= (1,) for one in unsplit)
    masters = {part for name in masters for part in weights_of(name, stored)}

    def role_of(name: str, tensor: Stored) -> Role:
        if name in masters:
            return Role.MASTER
        if name in roles:
            return roles[name]
        if masters and tensor.sharded:
            return Role.FROZEN
        floating = "float" in tensor.dtype or "complex" in tensor.dtype
        whole_by_choice = all_sharded and tensor.shape[:1] != (1,)
        return Role.BUFFER if whole_by_choice or not floating or name.endswith(_BUFFER_ENDINGS) else Role.WEIGHT

    states, checkpoint.tensors = checkpoint.tensors, {}
    for name, tensor in stored.items():
        if name not in checkpoint.aliases:
            checkpoint.add(tensor.named(name, role_of(name, tensor)))
    checkpoint.tensors |= states
    checkpoint.optimizer_is_optional = True
    if placeholders := find_placeholders(checkpoint):
        checkpoint.masters_problem = f"{placeholders.message}\n{placeholders.remedy}"
    if given and checkpoint.groups:
        regroup(checkpoint, given)


def _matching(checkpoint: Checkpoint, option: str, patterns: Sequence[str], names: list[str]) -> list[str]:
    matched = []
    for pattern in patterns:
        found = [name for name in names if name == pattern or fnmatch.fnmatchcase(name, pattern)]
        if not found:
            raise CheckpointError(f"{option} {pattern!r} matches no tensor of {checkpoint.url}: {some(names)}.")
        matched += found
    return matched


def _tie(
    checkpoint: Checkpoint, reading: Reading, root: Store, stored: Mapping[str, Stored], trained: set[str]
) -> None:
    """Find the aliases: names given with --tie, and tensors with another's bytes or a trained one's checksums."""
    told = dict(reading.tie)
    by_place: dict[Hashable, str] = {}
    by_digest: dict[Hashable, list[str]] = {}
    for name in sorted(stored, key=lambda name: (name not in trained, name in told)):
        tensor = stored[name]
        if 0 in tensor.shape:
            continue
        owner = by_place.setdefault(tensor.place, name)
        if name in trained:
            by_digest.setdefault(tensor.digest, []).append(name)
        elif owner != name:
            checkpoint.aliases[name] = owner
        elif tensor.digest is not None and len(tensor.shape) > 1 and len(by_digest.get(tensor.digest, ())) == 1:
            checkpoint.aliases[name] = by_digest[tensor.digest][0]
    for alias, name in told.items():
        if alias in trained and name not in trained:
            alias, name = name, alias
        name = checkpoint.aliases.get(name, name)
        problem = None
        if name not in stored:
            problem = f"{checkpoint.url} has no tensor {name}"
        elif alias in trained:
            problem = "each has optimizer state of its own"
        elif alias in stored and not _are_equal(checkpoint.sources, root, stored[alias], stored[name]):
            problem = "they hold different values"
        if problem:
            raise CheckpointError(f"--tie cannot tie {alias} to {name}: {problem}.")
        if alias != name:
            moved = {other: name for other, owner in checkpoint.aliases.items() if owner == alias}
            checkpoint.aliases |= {alias: name, **moved}
            checkpoint.module.setdefault(alias, stored[name])


def _are_equal(sources: Sources, root: Store, left: Stored, right: Stored) -> bool:
    """Compare two tensors by checksum, or else in full.

    A sample would not do, because a head that was trained for a few new tokens differs only in their rows.
    """
    if (left.dtype, left.shape) != (right.dtype, right.shape):
        return False
    if left.place == right.place or (left.digest is not None and left.digest == right.digest):
        return True
    numel, step = math.prod(left.shape), SAMPLE_BYTES // itemsize(left.dtype)
    both = left.named("", Role.WEIGHT), right.named("", Role.WEIGHT)

    def agree(start: int) -> bool:
        blocks = (sample(sources, root, tensor, start, min(start + step, numel)) for tensor in both)
        return next(blocks) == next(blocks)

    return all(in_parallel(agree, range(0, numel, step), REQUESTS_AT_ONCE if root.remote else 1))
