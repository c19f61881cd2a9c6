"""Notices that a file of settings, such as split rules or a DeepSpeed config, was edited after a conversion."""

import hashlib
from collections.abc import Mapping
from typing import NamedTuple

import msgspec

from shardflow.checkpoint.file_names import MANIFEST_NAME
from shardflow.conversion import stages
from shardflow.options.fields import options_of
from shardflow.options.jobs import Job
from shardflow.settings.files import MAX_BYTES
from shardflow.storage.base import Listing, Store
from shardflow.storage.urls import find_file
from shardflow.transfer.publishing import ownership
from shardflow.transfer.publishing.manifest import Manifest, encode_manifest, read_manifest
from shardflow.transfer.running.lease import Lease


class SettingsFile(NamedTuple):
    digest: str
    saved: float


def settings_of(job: Job) -> dict[str, SettingsFile]:
    """The files that a job's options name, by option. A preset or a folder is no such file."""
    named = {name for group in (job.source.reading, job.target) for name, one in options_of(group).items() if one.names}
    files = {}
    for name, url in job.options.items():
        if name in named and url:
            store, file = find_file(url, job.source.options)
            if file:
                content = store.read(file, 0, file.size) if file.size <= MAX_BYTES else file.version.encode()
                files[name] = SettingsFile(hashlib.sha256(content).hexdigest(), file.content_time)
    return files


def digests_of(files: Mapping[str, SettingsFile]) -> dict[str, str]:
    return {name: file.digest for name, file in files.items()}


def may_be_edited(files: Mapping[str, SettingsFile], manifest: Manifest, written: float) -> bool:
    """A manifest without digests is an earlier release's or a single command's, and only the times can tell."""
    if manifest.settings:
        return manifest.settings != digests_of(files)
    return any(file.saved > written for file in files.values())


def gives_same_result(job: Job) -> bool:
    """Whether the job would write the result that is there, as it does when only a comment was edited."""
    return stages.partition(job, stages.validate(stages.discover(job.source))).finished() is not None


def find_manifest(store: Store, listings: dict[str, Listing]) -> Manifest | None:
    """A result's manifest lies beside its data: at the top, or in the tag's folder. `listings` gains what is listed."""
    for folder in ("", *(name for name in listings[""].folders if not name.startswith("."))):
        if folder:
            listings[folder] = store.list_folder(folder)
        if MANIFEST_NAME in listings[folder].files:
            manifest = read_manifest(store, folder)
            return manifest if manifest and manifest.folder == folder else None
    return None


def record_settings(result: Store, files: Mapping[str, SettingsFile]) -> None:
    """Add the files' digests to a result's manifest. They must have been taken before the conversion read them."""
    listings = {"": result.list_folder()}
    if (manifest := find_manifest(result, listings)) and manifest.settings != digests_of(files):
        seen = listings[manifest.folder].files[MANIFEST_NAME]
        updated = msgspec.structs.replace(manifest, settings=digests_of(files))
        with Lease(result).held() as store:
            ownership.put(store, seen.path, encode_manifest(updated), seen)
