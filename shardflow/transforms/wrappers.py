"""Removes the parts that torch's wrappers add to parameter names, which no loader of the bare model knows."""

import re

from shardflow.checkpoint.model import Checkpoint, Role
from shardflow.errors import CheckpointError
from shardflow.transforms.renaming import Origin, renamed
from shardflow.transforms.selection import all_names

#: Activation checkpointing and FSDP1. A state dict leaves these out, but DeepSpeed's optimizer lists them.
HIDDEN = re.compile(r"(?<![^.])_(checkpoint|fsdp)_wrapped_module\.")
#: torch.compile. A compiled model's state dict has it, and only a compiled model loads that.
COMPILED = re.compile(r"(?<![^.])_orig_mod\.")


def without_wrapper(source: Checkpoint, wrapper: re.Pattern[str]) -> Checkpoint:
    """Return the checkpoint with the wrapper's part removed from every name, or itself if no name has it.

    DeepSpeed then holds a parameter twice: under the optimizer's name, and as a working copy under the state dict's.
    The first is kept. Two tensors that would share a name in any other way are refused.
    """
    stored, tensors = all_names(source), source.state_dict()
    if not any(map(wrapper.search, stored)):
        return source
    holders: dict[str, str] = {}
    for name in sorted(tensors, key=lambda name: not wrapper.search(name)):
        holder = holders.setdefault(bare := wrapper.sub("", name), name)
        is_copy = wrapper is HIDDEN and name == bare and tensors[name].role is not Role.MASTER
        if holder != name and not (is_copy and tensors[name].shape == tensors[holder].shape):
            raise CheckpointError(
                f"{holder} and {name} would both be {bare} without their wrappers. Give one another name with --rename."
            )
    aliases = {wrapper.sub("", alias): wrapper.sub("", name) for alias, name in stored.items()}
    for alias, name in aliases.items():
        # The tie was seen between working copies, and the master may be under its other name.
        if alias != name and alias in holders and tensors[holders[name]].role is not Role.MASTER:
            holders[name] = holders.pop(alias)
    aliases = {alias: name for alias, name in aliases.items() if alias not in holders}
    source.account.drop(tensors.keys() - set(holders.values()), "it is a working copy of a parameter that is carried")
    return renamed(source, {bare: Origin((name,)) for bare, name in holders.items()}, aliases)
