"""What torchtitan's trainer loads beside the model and the optimizer: its counters, scheduler and data loader."""

import pickle
from typing import Any

from shardflow.checkpoint.leaves import Leaf, Leaves
from shardflow.checkpoint.model import Checkpoint
from shardflow.checkpoint.output import Output
from shardflow.checkpoint.values import as_number
from shardflow.containers.stored import add_leaves
from shardflow.formats.state_dict.data_loader import LOADER, SKIP_LOADER
from shardflow.formats.state_dict.training_state import step_of
from shardflow.formats.torchtitan.optimizer import recorded_peak
from shardflow.formats.torchtitan.settings import Settings

#: Where the loader's state of another data-parallel size is kept. torchtitan passes over keys that it does not ask for.
_EARLIER = "earlier_dataloader"
_TOKENS = "train_state.ntokens_seen"
#: torchdata's loader takes an empty state as the order to begin anew.
_AT_START = pickle.dumps({}, protocol=2)


def is_own(source: Checkpoint) -> bool:
    """Return whether the source's training state is torchtitan's, and of the step that the source is at."""
    step = source.training.values.get("train_state.step")
    return step is not None and as_number(getattr(step.value, "record", step.value)) == source.training.step


def new_state(source: Checkpoint, ranks: int, output: Output) -> Leaves:
    """Return the state of a job that continues another framework's run."""
    step = source.training.step
    if step is None:
        counts = (as_number(step_of(source, group, name)) for group in source.groups for name in group.names)
        step = int(max(count or 0 for count in counts))
    leaves = _fresh_loader(ranks)
    add_leaves(leaves, ("train_state",), {"step": step, "ntokens_seen": 0})
    add_leaves(leaves, ("lr_scheduler",), {"last_epoch": step})
    output.notes.append(
        f"The job continues from step {step:,} on its own learning-rate schedule. It counts tokens from 0 and reads "
        f"its data from the start. The loader is written for DP {ranks}; another size needs --dp, or {SKIP_LOADER}."
    )
    output.notes += [f"{what} has no place in torchtitan, and is left out." for what in source.training.not_portable]
    return leaves


def older_scheduler(source: Checkpoint, settings: Settings, state: Leaves, output: Output) -> Leaves:
    """Return the entries that 0.2 loads, which are all those of torch's LambdaLR for one group."""
    if "lr_scheduler.base_lrs" in state:
        return {}
    group = next(group for group in source.groups if group.names)
    rate, peak = (group.settings or {})["lr"], settings.lr or recorded_peak(group)
    if peak is None:
        output.warnings.append(
            f"torchtitan 0.2 takes its peak learning rate from the checkpoint, and the source has only its last, "
            f"{rate}. That is written. Give the peak with --format-setting lr=RATE."
        )
    epoch = state["lr_scheduler.last_epoch"].value
    whole: dict[str, Any] = {"base_lrs": [peak or rate], "_last_lr": [rate], "lr_lambdas": [None]}
    whole |= {"_step_count": epoch + 1, "_is_initial": False, "_get_lr_called_within_step": False, "verbose": False}
    leaves: Leaves = {}
    add_leaves(leaves, ("lr_scheduler",), whole)
    return leaves


def resized(leaves: Leaves, saved: int, ranks: int, output: Output) -> Leaves:
    """Return the leaves with a loader for `ranks` ranks. One rank's position says nothing about another share's."""
    own, earlier = ({key: leaf for key, leaf in leaves.items() if leaf.path[0] == top} for top in (LOADER, _EARLIER))
    result = {key: leaf for key, leaf in leaves.items() if key not in own}
    kept = earlier.get(f"{_EARLIER}.world_size")
    if kept and kept.value == ranks:
        result = {key: leaf for key, leaf in result.items() if key not in earlier} | _moved(earlier, LOADER)
        output.notes.append(f"The data position that was saved at DP {ranks} is restored.")
    else:
        result |= _fresh_loader(ranks) | ({} if earlier else _moved(own, _EARLIER))
        output.warnings.append(
            f"The data position of DP {saved} cannot be shared out among {ranks} ranks. The job resumes at DP {ranks} "
            f"and reads its data from the start again, as it would with {SKIP_LOADER}. Skip or reshuffle what it has "
            f"seen. The old position is kept under {_EARLIER!r}, and a reshape back to its size restores it."
        )
    if (tokens := result.get(_TOKENS)) and type(tokens.value) is int:
        result[_TOKENS] = tokens._replace(value=tokens.value * saved // ranks)
        output.notes.append(f"{_TOKENS} is one rank's count, so it is scaled to keep the job's total.")
    return result


def _fresh_loader(ranks: int) -> Leaves:
    leaves: Leaves = {}
    add_leaves(leaves, (LOADER,), {f"dp_rank_{rank}": _AT_START for rank in range(ranks)} | {"world_size": ranks})
    return leaves


def _moved(leaves: Leaves, top: str) -> Leaves:
    return {f"{top}.{key.partition('.')[2]}": Leaf((top, *path[1:]), value) for key, (path, value) in leaves.items()}
