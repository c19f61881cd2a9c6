"""A run's root as torchtitan lays it out: `step-N` folders and no pointer, in the job's folder or its `checkpoint/`."""

import re
from typing import NamedTuple

from shardflow.containers.dcp.metadata import METADATA
from shardflow.formats.dcp.discovery import OWN_FILE
from shardflow.storage.base import Listing, Store
from shardflow.text import natural_key, some

_STEP = re.compile(r"step-[0-9]+")
_FOLDER = "checkpoint"
#: What tells Megatron-Core's DCP folders from others.
_MEGATRON_FILE = "metadata.json"
#: What a job leaves in its folder beside its checkpoints.
_LOG_FOLDER = re.compile(r"tb|wandb|\w*(logs?|traces?)|profil\w*|memory_snapshot")
_LOG_FILE = re.compile(r"(?!metadata\.json).*\.(json|toml|ya?ml|log|out|err|md|sh)|\.DS_Store|\.gitignore")


class Run(NamedTuple):
    store: Store
    #: The names of its steps, the oldest first, and of the step to read.
    steps: list[str]
    chosen: str


def find_steps(store: Store, listing: Listing, tag: str | None) -> Run | None:
    """Return None if the folder holds anything else that could be meant, or its steps are of another format."""
    folders = [name for name in listing.folders if not name.startswith(".") and not _LOG_FOLDER.fullmatch(name)]
    if not folders or not all(map(_LOG_FILE.fullmatch, listing.files)):
        return None
    if folders == [_FOLDER]:
        store = store.child(_FOLDER)
        return find_steps(store, store.list_folder(), tag)
    if not all(map(_STEP.fullmatch, folders)) or (tag and tag not in folders):
        return None
    steps = sorted(folders, key=natural_key)
    for step in [tag] if tag else reversed(steps):
        inner = store.list_folder(step)
        if METADATA in inner.files and _MEGATRON_FILE not in inner.files:
            return Run(store, steps, step)
        # Only a save that is under way is passed over. A last step in the hub's format is for the user to choose.
        if inner.folders or not all(OWN_FILE.fullmatch(name) or name[0] == "." for name in inner.files):
            return None
    return None


def choose_step(run: Run, tag: str | None) -> tuple[Store, tuple[str, ...]]:
    """Return the step's folder, and a warning if there was a choice that the user did not make."""
    if tag or len(run.steps) == 1:
        return run.store.child(run.chosen), ()
    later = run.steps[run.steps.index(run.chosen) + 1 :]
    unfinished = f" These have no {METADATA}, so they are unfinished: {some(later)}." if later else ""
    return run.store.child(run.chosen), (
        f"Of the {len(run.steps)} steps in {run.store.url()}, {run.chosen} is read, as torchtitan would resume from it."
        f"{unfinished} --tag picks another.",
    )
