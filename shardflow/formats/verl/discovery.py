"""Finds the rank files from a role's folder, a step's folder or a run's root, with listings and the tracker file."""

import posixpath
from dataclasses import dataclass, field

from shardflow.checkpoint.pointers import TRACKER, read_pointer
from shardflow.containers.read_errors import RESTORE, refuse
from shardflow.errors import CheckpointError, IncompleteCheckpointError, UnsupportedError
from shardflow.findings import Code
from shardflow.formats.side_files import is_side_file
from shardflow.formats.verl.file_names import (
    EXTRA,
    MODEL,
    OPTIMIZER,
    ROLES,
    STEP_FOLDER,
    VERL_FILE,
    file_name,
    rank_files,
)
from shardflow.storage.base import Entry, Listing, Store, is_inside
from shardflow.text import natural_key, some


@dataclass
class Found:
    """All paths are relative to the folder that the user named."""

    #: The listing of each role's folder, the actor's first.
    roles: dict[str, Listing]
    #: The step's folder, if the user named the run's root.
    step: str = ""
    #: The step's files that are no role's, such as the data loader's state.
    others: list[Entry] = field(default_factory=list)


def has_rank_files(listing: Listing) -> bool:
    return any(map(VERL_FILE.fullmatch, listing.files))


def _steps(listing: Listing) -> list[str]:
    return sorted(filter(STEP_FOLDER.fullmatch, listing.folders), key=natural_key)


def _roles(store: Store, step: str, listing: Listing) -> dict[str, Listing]:
    """verl's fine-tuning trainer has one model, and puts its files in the step's folder itself."""
    if has_rank_files(listing):
        return {step: listing}
    paths = [posixpath.join(step, role) for role in ROLES if role in listing.folders]
    return {path: inner for path in paths if has_rank_files(inner := store.list_folder(path))}


def is_step_or_run(store: Store, listing: Listing, tag: str | None) -> bool:
    if tag:
        return tag in _steps(listing) and bool(_roles(store, tag, store.list_folder(tag)))
    # The newest step may have only just begun.
    steps = ((step, store.list_folder(step)) for step in reversed(_steps(listing)[-2:]))
    return bool(_roles(store, "", listing)) or any(_roles(store, step, inner) for step, inner in steps)


def discover(store: Store, listing: Listing, tag: str | None) -> Found:
    if not tag and rank_files(listing.files) and (has_rank_files(listing) or not is_step_or_run(store, listing, None)):
        return Found({"": listing})
    step = tag or ("" if _roles(store, "", listing) else _tracked_step(store, listing))
    listing = store.list_folder(step) if step else listing
    roles = _roles(store, step, listing)
    if not roles:
        raise IncompleteCheckpointError(f"{store.url(step)} holds no rank files. Pick another step with --tag.")
    if step in roles:
        return Found(roles, step)
    begun = [path for role in ROLES if role in listing.folders and (path := posixpath.join(step, role)) not in roles]
    empty = [f"{store.url(path)} holds no rank files." for path in begun if not store.list_folder(path).folders]
    refuse(empty, RESTORE, IncompleteCheckpointError, Code.MISSING)
    return Found(roles, step, files_under(store, step, listing, skipped=list(roles)))


def _tracked_step(store: Store, listing: Listing) -> str:
    steps = _steps(listing)
    choice = f"Pick one with --tag: {some(steps, 50)}."
    if TRACKER not in listing.files:
        if len(steps) > 1:
            raise CheckpointError(f"{store.url()} holds {len(steps)} steps and no {TRACKER}. {choice}")
        return steps[0]
    number = read_pointer(store, listing.files[TRACKER])
    if f"global_step_{number}" not in steps:
        raise CheckpointError(f"{store.url(TRACKER)} names the step {number[:40]!r}, which has no folder. {choice}")
    return f"global_step_{number}"


def files_under(store: Store, folder: str, listing: Listing, skipped: list[str]) -> list[Entry]:
    """Return the files in and below a folder that a reshape carries. `skipped` are paths of its files and folders."""
    files = list(listing.files.values())
    for name in listing.folders:
        if not name.startswith(".") and (path := posixpath.join(folder, name)) not in skipped:
            files += store.walk(path)
    kept = (file for file in files if file.path not in skipped and is_inside(file.path))
    return sorted(
        (file for file in kept if is_side_file(file.path.removeprefix(f"{folder}/"))), key=lambda f: natural_key(f.path)
    )


def files_by_kind(store: Store, folder: str, listing: Listing, kinds: tuple[str, ...]) -> dict[str, list[Entry]]:
    """Return the files of each kind in rank order, and refuse them unless every rank has exactly one."""
    url, files = store.url(folder), rank_files(listing.files)
    sizes = sorted({file.world_size for file in files.values() if file.world_size is not None})
    if len(sizes) > 1:
        examples = (min(name for name, file in files.items() if file.world_size == size) for size in sizes)
        message = f"{url} holds files of the world sizes {some(sizes)}, such as {some(examples)}."
        refuse([message], "Move the files of all but one save away.", code=Code.MIXED)
    world_size = sizes[0] if sizes else max(file.rank for file in files.values()) + 1
    found: dict[str, list[Entry]] = {}
    missing, surplus = [], []
    for kind in kinds:
        own = {name: file for name, file in files.items() if file.kind == kind}
        if len(stems := sorted({file.stem for file in own.values()})) > 1:
            if kind == EXTRA:  # They are carried as side files.
                continue
            raise UnsupportedError(f"{url} holds several sets of rank files: {some(stems)}.\nGive each its own folder.")
        if not own and kind != MODEL:
            continue
        by_rank: dict[int, str] = {}
        for name, file in sorted(own.items()):
            if by_rank.setdefault(file.rank, name) != name:
                surplus.append(f"{url} has rank {file.rank} twice: {by_rank[file.rank]} and {name}.")
            elif file.rank >= world_size:
                surplus.append(f"{url} has {name}, but a job of {world_size} ranks has no rank {file.rank}.")
        for rank in (rank for rank in range(world_size) if rank not in by_rank):
            name = file_name(kind, world_size, rank) if has_rank_files(listing) else f"the {kind} file of rank {rank}"
            missing.append(f"{url} lacks {name}.")
        found[kind] = [listing.files[by_rank[rank]] for rank in sorted(by_rank)]
    refuse(surplus, "Move the file that is not of this save away.", code=Code.MIXED)
    remedy = "Each node may have saved its own ranks: copy all of them into one folder."
    if len(found[MODEL]) == world_size and OPTIMIZER in kinds:
        remedy += " An export with --working-weights needs only the model's files."
    refuse(missing, remedy, IncompleteCheckpointError, Code.MISSING)
    return found
