"""For one folder, before anything is copied: whether it is whole, and what the destination has of it."""

import contextlib
import posixpath
from dataclasses import dataclass, field

from shardflow.checkpoint.model import SourceFile, Sources
from shardflow.errors import CheckpointError, IncompleteCheckpointError, UnsupportedError
from shardflow.formats import registry
from shardflow.formats.audit import audit
from shardflow.formats.file_roles import is_checkpoint_file, is_entry_point
from shardflow.formats.options import Reading
from shardflow.storage.base import Entry, Listing, Store
from shardflow.text import some
from shardflow.threads import in_parallel
from shardflow.transfer import destination as places
from shardflow.transfer.checksums import compare_records, mismatch_in
from shardflow.transfer.digests import file_crcs, read_spans, whole
from shardflow.transfer.job import Job
from shardflow.transfer.manifest import Manifest, ManifestFile, read_manifest
from shardflow.transfer.migration.folders import Folder
from shardflow.transfer.state import RunState


@dataclass
class Survey:
    """`source` and `destination` are the folder on each side."""

    folder: Folder
    source: Store
    destination: Store
    #: Why it cannot be copied, and what is wrong with it if it can.
    obstacle: str | None = None
    faults: list[str] = field(default_factory=list)
    #: The manifest of the conversion that wrote the source. It is copied in place of a new one.
    carried: bytes | None = None
    #: What the destination held, and of that what is known to be the same as the source.
    present: dict[str, Entry] = field(default_factory=dict)
    kept: dict[str, ManifestFile] = field(default_factory=dict)
    wanted: list[SourceFile] = field(default_factory=list)
    #: Files of another checkpoint. With those that differ, they are the `conflicts` that need --overwrite.
    stale: list[str] = field(default_factory=list)
    conflicts: list[str] = field(default_factory=list)
    sealed: bool = False

    @property
    def is_done(self) -> bool:
        return self.sealed and not self.wanted and not self.stale


def survey(folder: Folder, root: Store, destination: Store, job: Job) -> Survey:
    result = Survey(folder, root.child(folder.path), destination.child(folder.path))
    result.present = places.list_around(result.destination, ["", *folder.files])
    older = read_manifest(result.destination, "")
    result.kept = vouched_for(result, older, result.present)
    if folder.format:
        result.stale = [path for path in result.present if path not in folder.files and is_checkpoint_file(path)]
    result.sealed = len(result.kept) == len(folder.files) and (older is not None or not folder.files)
    if result.is_done:
        return result
    everything = [*folder.files.values(), *folder.pointers, *filter(None, [folder.manifest])]
    archived = in_parallel(result.source.is_archived, everything)
    if names := [file.path for file, cold in zip(everything, archived, strict=True) if cold]:
        result.obstacle = f"It holds archived objects, which must be restored first: {some(names)}."
        return result
    try:
        files = _examine(result, job)
        if not result.faults or job.include_incomplete:
            _note_carried_manifest(result)
            _compare(result, files, older, job)
    except CheckpointError as error:  # It is being written or removed.
        result.obstacle = " ".join(str(error).splitlines())
    if result.faults and not job.include_incomplete:
        result.obstacle = f"It is incomplete or damaged: {some(result.faults, 3)}"
    return result


def vouched_for(survey: Survey, manifest: Manifest | None, present: dict[str, Entry]) -> dict[str, ManifestFile]:
    """Files that an earlier copy verified, and that have the same version since on both sides."""
    if manifest is None or manifest.verb != "migrate" or manifest.source.url != survey.source.url():
        return {}
    copied = {(file.path, file.size, file.version) for file in manifest.source.files}
    same = {path for path, file in survey.folder.files.items() if (path, file.size, file.version) in copied}
    return {file.path: file for file in places.untouched(manifest, present) if file.path in same}


def _examine(survey: Survey, job: Job) -> list[SourceFile]:
    """Notes what the headers show to be wrong, and returns the files with their records' CRCs."""
    folder, known = survey.folder, []
    if folder.format in ("deepspeed", "universal"):
        inner = [path.partition("/")[0] for path in folder.files if "/" in path]
        audited = audit(survey.source, "", Listing({p: f for p, f in folder.files.items() if "/" not in p}, inner))
        survey.faults, known = audited.findings, audited.files
    # The audit has shown DeepSpeed's files to be sound, so of its reader only the word on missing ones counts.
    counts = IncompleteCheckpointError if folder.format == "deepspeed" else CheckpointError
    if folder.format and (known or folder.format != "deepspeed") and not survey.faults:
        given = survey.source.child(next(iter(folder.files))) if len(folder.files) == 1 and not known else survey.source
        try:
            with contextlib.suppress(UnsupportedError):
                root, found = registry.discover(given, None)
                for file in registry.read(root, found, Reading(), job.source.options).sources.files:
                    path = posixpath.relpath(root.full_path(file.path), survey.source.root)
                    known.append(SourceFile(path, file.size, file.version, file.checksums))
        except CheckpointError as error:
            survey.faults += [" ".join(str(error).splitlines())] * isinstance(error, counts)
    records = {(file.path, file.version): file.checksums for file in known}
    return [SourceFile(p, f.size, f.version, records.get((p, f.version), [])) for p, f in folder.files.items()]


def _note_carried_manifest(survey: Survey) -> None:
    if file := survey.folder.manifest:
        own = read_manifest(survey.source, "")
        if own is None or own.verb != "migrate":
            survey.carried = survey.source.read(file, 0, file.size)
            survey.sealed = survey.destination.read_whole(file.path) == survey.carried


def _compare(survey: Survey, files: list[SourceFile], older: Manifest | None, job: Job) -> None:
    state, present = RunState(survey.destination), survey.present
    header = state.header()
    # An interrupted copy has made these appear. It goes on with the same plan, and checks them itself.
    ours = set(header.paths) if header and state.publishing else set()
    alike = [
        file
        for file in files
        if file.path not in survey.kept and file.path not in ours and (found := present.get(file.path))
        if found.size == file.size and not survey.destination.is_archived(found)
    ]
    copies = [SourceFile(file.path, file.size, present[file.path].version) for file in alike]
    spans = read_spans(survey.source, alike, whole(alike), job.memory, job.workers)
    damaged = compare_records(Sources(alike), spans, survey.source)[1]
    survey.faults += [mismatch_in(record) for record in damaged]
    crcs = file_crcs(copies, read_spans(survey.destination, copies, whole(copies), job.memory, job.workers))
    for index, crc in file_crcs(alike, spans).items():
        if crc == crcs[index]:
            copy = copies[index]
            survey.kept[copy.path] = ManifestFile(copy.path, copy.size, f"{crc:08x}", copy.version)

    settled = {*survey.kept, *ours}
    replaced = [file.path for file in files if file.path in present and file.path not in settled]
    # A log or a script that an earlier copy brought, and that nobody has touched here, follows its source.
    followed = older and older.verb == "migrate" and older.source.url == survey.source.url()
    is_loose = not survey.folder.format and not survey.folder.is_trainer_folder
    following = {file.path for file in places.untouched(older, present)} if older and followed and is_loose else set()
    survey.conflicts = [path for path in (*replaced, *survey.stale) if path not in following]
    if replaced or survey.stale:  # Entry points go first and come back last, so that nobody reads a mixture.
        survey.kept = {path: file for path, file in survey.kept.items() if not is_entry_point(path)}
    survey.wanted = [file for file in files if file.path not in survey.kept]
