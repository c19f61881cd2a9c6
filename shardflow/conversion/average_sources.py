"""Settles which checkpoints an average is taken of, and that its destination is not one of them."""

from dataclasses import replace

from shardflow.conversion.latest import newest_whole, path_of_save
from shardflow.errors import CheckpointError, DestinationError
from shardflow.formats.candidate import Candidate
from shardflow.formats.registry import file_roles
from shardflow.formats.search import search
from shardflow.options.averaging import Averaging
from shardflow.options.jobs import Source
from shardflow.storage import addresses
from shardflow.storage.base import Store
from shardflow.storage.snapshot import Snapshot
from shardflow.storage.urls import open_store
from shardflow.text import counted, some
from shardflow.transfer.publishing.manifest import read_manifest
from shardflow.transfer.running.state import RunState


def with_sources_chosen(job: Averaging) -> Averaging:
    """With --last, return the job for the newest whole checkpoints under its source, oldest first."""
    destination = open_store(job.destination, job.destination_options)
    _refuse_checkpoint(destination)
    if not job.last:
        return job
    root = Snapshot(open_store(job.source.url, job.source.options))
    saves = newest_whole(root, job.source, job.last, "--last", excluded=[destination.url()])
    paths = [path_of_save(save) for save in reversed(saves)]
    if len(paths) < job.last:
        found = f"{counted(len(paths), 'whole checkpoint')} ({some(path or '.' for path in paths)})"
        raise CheckpointError(f"--last asks for {job.last}, and {root.url()} holds only {found}.")
    source, *others = (_source_of(save, job.source) for save in reversed(saves))
    return replace(job, source=source, others=tuple(others), last=None)


def _source_of(save: Candidate, run: Source) -> Source:
    """A save is named by its own path, so that the result may lie beside it.

    But a tag folder that is named so reads the config in the folder above only if a `latest` is there too.
    """
    if save.tag and save.shared and not save.is_file and save.names.isdisjoint(file_roles().pointers):
        return replace(run, url=addresses.join(run.url, save.folder), reading=replace(run.reading, tag=save.tag))
    return replace(run, url=addresses.join(run.url, path_of_save(save)))


def _refuse_checkpoint(destination: Store) -> None:
    """In `average a b c --overwrite`, the destination may have been forgotten, and `c` would be replaced."""
    folder, name = destination.parent(), destination.root.rpartition("/")[2]
    if folder and folder.stat(name):
        found = ["it is a file"]
    elif any(
        one and one.verb == "average" for one in (read_manifest(destination, ""), RunState(destination).journal())
    ):
        return
    else:
        found = [one.name for saves in search(destination)[0] for one in saves if one.format]
    if found:
        raise DestinationError(
            f"The destination {destination.url()} holds a checkpoint that is not an average ({some(found, 3)}). "
            "It is never replaced, even with --overwrite.\n"
            "The last argument is the folder to write. If this was meant as a source, add that folder after it."
        )
