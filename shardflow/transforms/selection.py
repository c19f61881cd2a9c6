"""Which tensors an export takes, and what it calls them: --trainable-only, --include, --exclude and --rename."""

import difflib
import re
from collections.abc import Collection, Sequence

from shardflow.checkpoint.model import Checkpoint, Role
from shardflow.errors import CheckpointError, UsageError
from shardflow.text import some
from shardflow.transforms.renaming import Origin, renamed

_PLAIN = re.compile(r"[\w.]+")
_COLLISIONS_SHOWN = 20


def _compile(pattern: str) -> re.Pattern[str]:
    """In a plain name a dot is a dot, so that `layers.1.` does not find `layers.10`."""
    return re.compile(re.escape(pattern) if _PLAIN.fullmatch(pattern) else pattern)


def matching(option: str, patterns: Sequence[str], names: Collection[str]) -> list[str]:
    """Return the names in which a pattern is found. A pattern that is found in none is refused."""
    found: dict[str, None] = {}
    for pattern in patterns:
        if not (own := dict.fromkeys(filter(_compile(pattern).search, names))):
            closest = some(difflib.get_close_matches(pattern, names, 4, 0))
            raise CheckpointError(f"{option} '{pattern}' matches no exported name. The nearest are {closest}.")
        found |= own
    return list(found)


def all_names(checkpoint: Checkpoint) -> dict[str, str]:
    """Every name of the state dict, second names last, each with the name that its data is stored under."""
    stored = {name: name for name in checkpoint.state_dict()}
    return stored | {alias: name for alias, name in checkpoint.aliases.items() if name in stored}


def select(checkpoint: Checkpoint, trainable_only: bool, include: Sequence[str], exclude: Sequence[str]) -> Checkpoint:
    names = all_names(checkpoint)
    if trainable_only:
        if not checkpoint.groups:
            checkpoint.require_optimizer()
        trained = {name for group in checkpoint.groups for name in group.names}
        trained |= {tensor.name for tensor in checkpoint.with_role(Role.MASTER)}
        untrained = [name for name, stored in names.items() if stored not in trained]
        checkpoint.account.drop(untrained, "--trainable-only leaves it out")
        names = {name: stored for name, stored in names.items() if stored in trained}
    if not names:
        raise CheckpointError(f"{checkpoint.url} holds no {'trainable ' * trainable_only}weights to export.")

    problems = []
    matched: dict[str, set[str]] = {"--include": set(), "--exclude": set()}
    for option, patterns in (("--include", include), ("--exclude", exclude)):
        for pattern in patterns:
            found = set(filter(_compile(pattern).search, names))
            matched[option] |= found
            if not found:
                closest = difflib.get_close_matches(pattern, names, 4, 0)
                problems.append(f"{option} '{pattern}' matches nothing. The nearest names are {some(closest)}.")
    if problems:
        among = f"the {len(names):,} {'trainable ' * trainable_only}names in {checkpoint.url}"
        raise CheckpointError("\n".join([*problems, f"A filter is a regular expression, searched for in {among}."]))

    included = [name for name in names if not include or name in matched["--include"]]
    kept = {name: name for name in included if name not in matched["--exclude"]}
    if not kept:
        raise CheckpointError(f"--exclude leaves nothing to export: it matches {some(included)}.")
    passing = {name: passes(name, include, exclude) for name in _without_weights(checkpoint)}
    checkpoint.account.drop(matched["--exclude"], "--exclude matches it")
    checkpoint.account.drop(names.keys() - kept.keys(), "no --include matches it")
    checkpoint.account.drop((name for name in passing if not passing[name]), "a filter leaves it out")
    return _with_names(checkpoint, kept, {name: name for name in passing if passing[name]})


def _without_weights(checkpoint: Checkpoint) -> list[str]:
    """The optimizer's names that the state dict lacks, as where it saves a fused parameter in parts."""
    weights = checkpoint.state_dict()
    return list(dict.fromkeys(state.name for state in checkpoint.with_role(Role.STATE) if state.name not in weights))


def passes(name: str, include: Sequence[str], exclude: Sequence[str]) -> bool:
    included, excluded = (any(_compile(one).search(name) for one in patterns) for patterns in (include, exclude))
    return (included or not include) and not excluded


def rename(checkpoint: Checkpoint, renames: Sequence[tuple[str, str]], warnings: list[str]) -> Checkpoint:
    """Each rename works on the result of the one before."""
    names = {name: name for name in all_names(checkpoint)}
    fused = {name: name for name in _without_weights(checkpoint)}
    for pattern, replacement in renames:
        fused = _substitute(fused, pattern, replacement)
        before, names = names, _substitute(names, pattern, replacement)
        if names == before:
            warnings.append(f"--rename '{pattern}={replacement}' changes no name. They are {some(names.values(), 3)}.")

    holders: dict[str, list[str]] = {}
    for old, new in (names | fused).items():
        holders.setdefault(new, []).append(old)
    for unusable in ("", "__metadata__"):
        if unusable in holders and renames:
            raise CheckpointError(f"--rename turns {some(holders[unusable])} into {unusable!r}, which is no name.")
    stored = all_names(checkpoint) | {name: name for name in fused}
    collisions = [
        f"  {new} would be {' and '.join(olds) if len(olds) == 2 else some(olds)}"
        for new, olds in holders.items()
        if len({stored[old] for old in olds}) > 1
    ]
    if collisions:
        if len(collisions) > _COLLISIONS_SHOWN:
            collisions[_COLLISIONS_SHOWN:] = [f"  ... and {len(collisions) - _COLLISIONS_SHOWN:,} more"]
        lines = ["--rename gives different tensors the same name:", *collisions]
        raise CheckpointError("\n".join([*lines, "Narrow the pattern, or leave one of each out with --exclude."]))
    return _with_names(checkpoint, names, fused)


def names_after(renames: Sequence[tuple[str, str]], names: Collection[str]) -> dict[str, str]:
    """Return what the renames make of each name."""
    new_names = {name: name for name in names}
    for pattern, replacement in renames:
        new_names = _substitute(new_names, pattern, replacement)
    return new_names


def _substitute(names: dict[str, str], pattern: str, replacement: str) -> dict[str, str]:
    expression, count = _compile(pattern), 0
    if not replacement and pattern.endswith(".") and _PLAIN.fullmatch(pattern) and pattern[0] != ".":
        # One wrapper goes: `module.` is no part of `_forward_module.`, and `model.model.` keeps its second half.
        expression, count = re.compile(rf"(?<![^.]){re.escape(pattern)}"), 1
    try:
        return {old: expression.sub(replacement, name, count) for old, name in names.items()}
    except (re.error, IndexError) as error:
        raise UsageError(f"--rename '{pattern}={replacement}': the replacement is not valid: {error}.") from error


def _with_names(checkpoint: Checkpoint, new_names: dict[str, str], fused: dict[str, str]) -> Checkpoint:
    """Of a tied tensor's names, the first that remains holds the data and the optimizer's state."""
    stored = all_names(checkpoint)
    holders: dict[str, str] = {}
    aliases = {}
    for old, new in new_names.items():
        holder = holders.setdefault(stored[old], new)
        if holder != new:
            aliases[new] = holder
    origins = {new: Origin((name,)) for name, new in holders.items()}
    return renamed(checkpoint, origins, aliases, origins | {new: Origin((name,)) for name, new in fused.items()})
