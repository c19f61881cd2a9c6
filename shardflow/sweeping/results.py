"""Tells from a manifest and listings whether a checkpoint is already converted. No header is read."""

import posixpath
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from shardflow.checkpoint.file_names import MANIFEST_NAME
from shardflow.formats.candidate import Candidate
from shardflow.formats.registry import file_roles
from shardflow.formats.side_files import MODEL_FILES, RANDOM_STATE_PATTERN
from shardflow.storage.base import STATE_FOLDER, Entry, Listing, Store, is_within
from shardflow.sweeping.settings_files import SettingsFile, find_manifest, may_be_edited
from shardflow.transfer.publishing.manifest import Manifest, changed_options, read_manifest

#: `outdated` is this checkpoint's own result, which may be replaced: side files have come since, or it lost files.
#: `edited` is its own result too, but somebody has changed files in it, which a sweep must not throw away.
#: `unknown` is left to the conversion, which finds it equal, resumes it, or refuses it.
#: `doubtful` is its own result, but a file of settings was edited since, and only a plan shows whether that matters.
State = Literal["current", "outdated", "edited", "unknown", "doubtful"]


@dataclass(frozen=True)
class Wanted:
    """A result, with the options that its manifest would record."""

    verb: str
    store: Store
    #: None stands for any options.
    options: Mapping[str, Any] | None
    #: The folder under the root that the verb is given, which a copy mirrors.
    given: str
    settings: Mapping[str, SettingsFile] = field(default_factory=dict)
    #: The result's manifest, where the caller has read it already.
    manifest: Manifest | None = None


def copy_folder(candidate: Candidate, given: str) -> str:
    """The folder that a copy of `given` mirrors. A single file is copied into the folder that holds it."""
    return posixpath.dirname(given) if candidate.is_file else given


def state_of(wanted: Wanted, root: Store, candidate: Candidate) -> State:
    if wanted.verb == "migrate":
        return _state_of_copy(wanted, root, candidate)
    listings = {"": wanted.store.list_folder()}
    if wanted.verb == "profile":  # A report has no manifest.
        return "current" if "report.json" in listings[""].files else "unknown"
    if manifest := wanted.manifest:
        listings[manifest.folder] = wanted.store.list_folder(manifest.folder)
    else:
        manifest = find_manifest(wanted.store, listings)
    if manifest is None and (earlier := place_in_first_release(wanted.store, candidate)):
        found = state_of(replace(wanted, store=earlier), root, replace(candidate, is_file=False))
        return found if found in ("current", "edited") else "unknown"
    if manifest is None or manifest.verb != wanted.verb or changed_options(manifest, wanted.options or {}):
        return "unknown"
    present = {root.url(file.path): file for file in (*candidate.files, *candidate.shared)}
    recorded = {posixpath.join(manifest.source.url, file.path): file for file in manifest.source.files}
    shared = {file.path for file in candidate.shared}
    unlisted = [root.url(folder) for folder in candidate.unlisted]
    changed = False
    for url, then in recorded.items():
        now = present.get(url)
        # A job may write its shared config again with each save.
        same = now and (now.size == then.size if now.path in shared else now.version == then.version)
        if file_roles().is_data(url):
            if not same and not any(is_within(url, folder) for folder in unlisted):
                return "unknown"
        elif now and not same:
            changed = True
    if not any(url in present for url in recorded):
        return "unknown"
    written = listings[manifest.folder].files[MANIFEST_NAME].content_time
    carried = {posixpath.basename(file.path) for file in manifest.files}
    late = [
        file
        for url, file in present.items()
        if url not in recorded
        and _is_carried(file, wanted.verb)
        and (file.name not in carried or (file.path not in shared and file.content_time > written))
    ]
    lost, edited = _lost_and_edited(wanted.store, manifest, listings, written)
    # A side file that came late must not replace one of that name which somebody put into the result.
    unlisted_there = {name for listing in listings.values() for name in listing.files} - carried
    if edited or any(file.name in unlisted_there for file in late):
        return "edited"
    if changed or late or lost:
        return "outdated"
    if wanted.options is None:  # Nothing is to be converted, so what a killed run left behind does not matter.
        return "current"
    if may_be_edited(wanted.settings, manifest, written):
        return "doubtful"
    # Only the conversion can tell whether a further source, such as a LoRA adapter's base, has changed.
    return "unknown" if STATE_FOLDER in listings[""].folders or manifest.other_sources else "current"


def has_read(manifest: Manifest, root: Store, candidate: Candidate) -> bool:
    """Whether the conversion that left this manifest opened each of the checkpoint's data files as it is now."""
    recorded = {posixpath.join(manifest.source.url, file.path): file.version for file in manifest.source.files}
    data = {root.url(file.path): file.version for file in candidate.files if file_roles().is_data(file.path)}
    is_same = data == {url: version for url, version in recorded.items() if file_roles().is_data(url)}
    return is_same and not candidate.unlisted and not manifest.options.get("working_weights")


def place_in_first_release(place: Store, candidate: Candidate) -> Store | None:
    """The first release took a folder with one safetensors file for the checkpoint, so its result is one level up."""
    above = place.parent() if candidate.format == "safetensors" and candidate.is_file else None
    return above if above and MANIFEST_NAME in above.list_folder().files else None


def has_copy(wanted: Wanted, candidate: Candidate) -> bool:
    """Whether a migration has finished a copy that has any of the checkpoint's files, in whatever version."""
    paths = [file.path.removeprefix(wanted.given).lstrip("/") for file in candidate.files]
    for folder in dict.fromkeys(map(posixpath.dirname, paths)):
        is_sealed = MANIFEST_NAME in wanted.store.list_folder(folder).files
        if is_sealed and (manifest := read_manifest(wanted.store, folder)):
            names = {posixpath.basename(file.path) for file in manifest.files}
            if manifest.verb == "migrate" and not names.isdisjoint(map(posixpath.basename, paths)):
                return True
    return False


def _state_of_copy(wanted: Wanted, root: Store, candidate: Candidate) -> State:
    """A migration adds what is missing by itself, so a copy is never `outdated`."""
    files = candidate.files if candidate.is_file else [*candidate.files, *candidate.shared, *candidate.pointers]
    copies = {
        file.path.removeprefix(wanted.given).lstrip("/"): file for file in files if is_within(file.path, wanted.given)
    }
    listings = {folder: wanted.store.list_folder(folder) for folder in set(map(posixpath.dirname, copies))}
    sealed = [folder for folder, listing in listings.items() if MANIFEST_NAME in listing.files]
    manifests = filter(None, (read_manifest(wanted.store, folder) for folder in sealed))
    versions = {
        posixpath.join(source.url, file.path): file.version
        for manifest in manifests
        for source in manifest.sources
        for file in source.files
        if manifest.verb == "migrate"
    }
    for path, file in copies.items():
        folder, name = posixpath.split(path)
        copy, then = listings[folder].files.get(name), versions.get(root.url(file.path))
        if copy is None or copy.size != file.size or STATE_FOLDER in listings[folder].folders:
            return "unknown"
        if file_roles().is_data(name) and not any(is_within(folder, above) for above in sealed):
            return "unknown"
        if then != file.version if then else copy.modified < file.content_time:
            return "unknown"
    return "current" if copies else "unknown"


def _is_carried(file: Entry, verb: str) -> bool:
    if verb == "export":
        return bool(MODEL_FILES.fullmatch(file.name)) or file.name == "adapter_config.json"
    # A reshape deals the random states out anew, so not all of them are in its result.
    return not (file_roles().is_data(file.name) or re.fullmatch(RANDOM_STATE_PATTERN, file.name))


def _lost_and_edited(
    store: Store, manifest: Manifest, listings: dict[str, Listing], written: float
) -> tuple[bool, bool]:
    """Deeper folders are one for each parameter, and are left to `verify`."""
    lost = edited = False
    for file in manifest.files:
        folder, name = posixpath.split(file.path)
        if "/" not in folder:
            if folder not in listings:
                listings[folder] = store.list_folder(folder)
            found = listings[folder].files.get(name)
            lost |= found is None
            rewritten = found is not None and found.version != file.version and found.content_time > written
            edited |= rewritten or (found is not None and found.size != file.size)
    return lost, edited
