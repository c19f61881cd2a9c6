"""Records at the top of a copy which folders a migration left out, so that `verify` can report them later."""

import logging
from collections.abc import Mapping

import msgspec

from shardflow.checkpoint.file_names import MANIFEST_NAME
from shardflow.migration.pointers import manifest_for_records
from shardflow.migration.tree_survey import Surveyed
from shardflow.transfer.publishing import ownership
from shardflow.transfer.publishing.manifest import LeftOut, Manifest, encode_manifest, read_manifest
from shardflow.transfer.running.lease import Lease


def record_left_out(surveyed: Surveyed, reasons: Mapping[str, str | None]) -> None:
    """`reasons` has each folder's path, with the reason if it was left out. If none was copied, none is recorded."""
    source, destination = surveyed.root.url(), surveyed.destination
    # The destination lacks nothing where an earlier run's copy of the folder stays.
    lacking = {
        path: LeftOut(source, reason)
        for path, reason in reasons.items()
        if path and reason and read_manifest(destination, path) is None
    }

    def updated(manifest: Manifest) -> dict[str, LeftOut]:
        # Without --tag this run has seen the whole source, and so forgets the folders that have gone from it.
        kept = {
            path: left
            for path, left in manifest.left_out.items()
            if path not in reasons and (left.source != source or surveyed.job.source.reading.tag)
        }
        return kept | lacking

    before = read_manifest(destination, "")
    copied_some = any(not reasons[at.folder.path] and at.folder.files for at in surveyed.surveys)
    if updated(before) == before.left_out if before else not (copied_some and lacking):
        return
    waiting = f"Another run is writing to {destination.url()}. This one waits for it."
    lease = Lease(destination)
    with lease.held(lambda: logging.getLogger("shardflow").warning(waiting)) as store:
        file = store.stat(MANIFEST_NAME)
        if manifest := manifest_for_records(store, file, source):
            lease.begin_publishing()
            content = encode_manifest(msgspec.structs.replace(manifest, left_out=updated(manifest)))
            ownership.put(store, MANIFEST_NAME, content, file)
