"""Makes a folder's survey. It decides what is copied, what stays, what may go, and what has to be refused.

A file counts as already copied if an earlier migration's manifest lists it, and neither side's version has changed
since. Otherwise both sides are read, because a size or an ETag is no checksum.
"""

import contextlib
import posixpath
import re
from collections.abc import Iterable

from shardflow.checkpoint.file_names import MANIFEST_NAME
from shardflow.checkpoint.model import SourceFile, Sources
from shardflow.errors import CheckpointError
from shardflow.formats.registry import file_roles
from shardflow.migration import wholeness
from shardflow.migration.folders import Folder
from shardflow.migration.survey import Surroundings, Survey, vouched_for
from shardflow.migration.wholeness import Condition
from shardflow.options.jobs import Job
from shardflow.storage.base import Entry, Store
from shardflow.text import one_line, some
from shardflow.threads import in_parallel
from shardflow.transfer.publishing import destination as places
from shardflow.transfer.publishing.manifest import ManifestFile, placed, read_manifest
from shardflow.transfer.publishing.overlap import refuse_shared_files
from shardflow.transfer.reading.checksums import compare_records, mismatch_in
from shardflow.transfer.reading.digests import file_crcs, read_spans, whole
from shardflow.transfer.running.state import RunState

_STEP = re.compile(r"(?:step|iter|checkpoint)\D{0,2}([0-9]+)")


def survey(folder: Folder, root: Store, destination: Store, around: Surroundings, job: Job) -> Survey:
    result = Survey(folder, root.child(folder.path), destination.child(folder.path), around)
    try:
        _Surveyor(result, job).run()
    except CheckpointError as error:  # It is being written or removed.
        result.obstacle = one_line(error)
    return result


class _Surveyor:
    def __init__(self, survey: Survey, job: Job) -> None:
        self._survey, self._job, self._limits = survey, job, places.Limits(job.memory, job.workers)
        self._files, self._source, self._destination = survey.folder.files, survey.source, survey.destination
        self._state = RunState(self._destination)

    def run(self) -> None:
        survey, folder = self._survey, self._survey.folder
        self._look()
        if self._is_as_recorded():
            return
        everything = [*self._files.values(), *folder.pointers, *filter(None, [folder.manifest])]
        if archived := self._archived(self._source, everything):
            survey.obstacle = f"It holds archived objects, which must be restored first: {some(archived)}."
            return
        condition = wholeness.examine(self._source, self._files, folder.format, folder.is_one_file, self._job)
        survey.faults, survey.result = condition.faults, condition
        files = condition.with_records(self._files.values())
        if not survey.faults or self._job.include_incomplete:
            resumed = self._resumed()
            differing = self._compare([file for file in files if file.path not in resumed])
            opened = {file.path for file in condition.opened}
            survey.faults += wholeness.cut_short(self._source, (p for p in differing if p not in opened), self._job)
        if survey.faults and not self._job.include_incomplete:
            survey.only_adds, survey.obstacle = True, f"It is incomplete or damaged: {some(survey.faults, 3)}"
            return
        survey.only_adds = survey.only_adds or bool(survey.faults)
        self._settle_differences(differing)
        if not survey.obstacle:
            self._settle_siblings(differing)
        if survey.result.faults:
            joins_others = survey.result is not condition and not survey.result.weights_only
            survey.hold_back_pointers(always=condition.one_nodes_ranks or joins_others)
        self._settle_manifest()
        self._choose_files(files, resumed)

    @staticmethod
    def _archived(store: Store, files: list[Entry]) -> list[str]:
        return [file.path for file, cold in zip(files, in_parallel(store.is_archived, files), strict=True) if cold]

    def _look(self) -> None:
        survey, folder = self._survey, self._survey.folder
        manifest = self._destination.stat(MANIFEST_NAME)
        survey.older = read_manifest(self._destination, "") if manifest else None
        survey.present = present = survey.look()
        if manifest:  # If it was replaced meanwhile, what is noted here is the earlier version.
            present[MANIFEST_NAME] = manifest
        else:
            present.pop(MANIFEST_NAME, None)
        refuse_shared_files(self._destination, present.keys() & self._files.keys(), self._source, list(self._files))
        survey.kept = vouched_for(survey, survey.older, present, self._limits, thorough=self._job.overwrite)
        survey.only_adds = survey.around.incomplete_inside and bool(folder.format or folder.is_trainer_folder)
        if before := survey.copied_before:
            survey.others = {f.path: f for f in before.files if f.path in present and f.path not in self._files}
            survey.awaited_by = dict(before.awaited_by)

    def _is_as_recorded(self) -> bool:
        """Whether an earlier copy has done it all. No header is read then."""
        survey, before = self._survey, self._survey.copied_before
        if not self._files and not survey.folder.manifest:
            survey.sealed = True
        elif before and len(survey.kept) == len(self._files) == len(before.files) - len(survey.others):
            siblings = file_roles().siblings(self._files, survey.present)
            waiting = (p.name in before.awaited_by or p.is_there() for p in survey.around.named_by)
            survey.sealed = survey.others.keys() >= set(siblings) and (not before.incomplete or all(waiting))
            if survey.sealed:
                survey.result = Condition(before.incomplete, weights_only=before.weights_only)
                survey.only_adds |= bool(before.incomplete) or any(map(file_roles().is_data, siblings))
        return survey.sealed

    def _resumed(self) -> set[str]:
        """The files of an interrupted copy that had begun to publish. It goes on with them, and checks them itself."""
        plan = self._state.plan() if self._state.journal() else None
        files = plan.layout.sources.files if plan and plan.verbatim and plan.source == self._source.url() else []
        unchanged = all(f.path in self._files and self._files[f.path].version == f.version for f in files)
        resumed = {file.path for file in files if unchanged}
        self._survey.kept = {path: file for path, file in self._survey.kept.items() if path not in resumed}
        return resumed

    def _compare(self, files: list[SourceFile]) -> list[str]:
        """Read both sides of the files that nothing vouches for, and return the paths of those that differ."""
        survey, present = self._survey, self._survey.present
        there = [file for file in files if file.path in present and file.path not in survey.kept]
        alike = [
            f for f in there if present[f.path].size == f.size and not self._destination.is_archived(present[f.path])
        ]
        spans = read_spans(self._source, alike, whole(alike), *self._limits)
        survey.faults += map(mismatch_in, compare_records(Sources(alike), spans, self._source)[1])
        copies = [
            ManifestFile(alike[i].path, alike[i].size, f"{crc:08x}") for i, crc in file_crcs(alike, spans).items()
        ]
        survey.kept |= {file.path: file for file in places.intact(self._destination, copies, present, self._limits)}
        return [file.path for file in there if file.path not in survey.kept]

    def _brought_before(self, paths: Iterable[str]) -> dict[str, ManifestFile]:
        """Those that are still as an earlier copy, finished or not, wrote them."""
        survey, journal, wanted = self._survey, self._state.journal(), set(paths)
        found: dict[str, ManifestFile] = {}
        if before := survey.copied_before:
            since, listed = places.written_at(before, survey.present), (f for f in before.files if f.path in wanted)
            found |= {f.path: f for f in places.intact(self._destination, listed, survey.present, self._limits, since)}
        coming = (
            (file for file in journal.coming if file.path in wanted) if journal and journal.verb == "migrate" else ()
        )
        return found | {f.path: f for f in places.intact(self._destination, coming, survey.present, self._limits)}

    def _has_grown(self, copy: ManifestFile) -> bool:
        """Whether the source's file begins with all of the copy, so that replacing the copy loses nothing."""
        file = self._files[copy.path]
        return file.size > copy.size and f"{self._source.crc32(file, 0, copy.size):08x}" == copy.crc32

    def _settle_differences(self, differing: list[str]) -> None:
        """Decide what becomes of each file that the destination has with other bytes."""
        survey, folder, before = self._survey, self._survey.folder, self._survey.copied_before
        brought = self._brought_before(differing) if differing else {}
        is_loose = not folder.format and not folder.is_trainer_folder
        # Nodes have the same paths, so among their parts a file with other bytes can be another node's.
        among_nodes = self._job.include_incomplete and survey.around.incomplete_below
        same_source = before is None or any(source.url == self._source.url() for source in before.sources)
        for path in differing:
            copy = brought.get(path)
            if survey.only_adds or (is_loose and among_nodes and copy and not self._job.overwrite):
                if copy and self._has_grown(copy):
                    survey.going.add(path)
                else:
                    survey.left_out.append(path)
                continue
            survey.going.add(path)
            # A log or a script follows its source. Weights are replaced only when the user says so.
            if not (copy and is_loose and same_source and not file_roles().may_hold_tensors(path)):
                survey.conflicts.append(path)
        is_data = file_roles().is_data if folder.format or folder.is_trainer_folder else file_roles().may_hold_tensors
        if clashing := [path for path in survey.left_out if is_data(path)]:
            self._meet_another_save(f"It has {some(clashing)} with other content.")

    def _meet_another_save(self, sign: str) -> None:
        survey = self._survey
        survey.meets_another_save, survey.left_out = True, []
        survey.obstacle = (
            f"It is incomplete or damaged, and {self._destination.url()} holds files of another save or a better "
            f"copy of this one. {sign} An incomplete source never replaces anything."
        )

    def _settle_siblings(self, differing: list[str]) -> None:
        """Decide about the files there that a loader would read together with the source's, which lacks them."""
        survey, folder = self._survey, self._survey.folder
        siblings = set(file_roles().siblings(self._files, survey.present))
        if (folder.format or folder.is_trainer_folder) and not survey.only_adds:
            stale, journal = self._stale(differing), self._state.journal()
            survey.going |= stale
            survey.conflicts += sorted(p for p in stale if not (journal and journal.lists(survey.present[p])))
            survey.others = {path: file for path, file in survey.others.items() if path not in stale}
            self._adopt(siblings - stale, Condition())
        elif siblings and folder.format:
            survey.result = together = self._together(siblings)
            unused = [f"It is whole without {some(together.unused)}."] if together.unused and survey.faults else []
            if sign := (together.mixed or unused or [self._other_step()])[0]:
                self._meet_another_save(sign)
            else:
                self._adopt(siblings, together)
        else:
            self._adopt(siblings, Condition())

    def _stale(self, differing: list[str]) -> set[str]:
        """For a whole source: the shards there that are not of its save. Those it has lost are not stale."""
        survey, is_data = self._survey, file_roles().may_hold_tensors
        strays = set(file_roles().strays(self._files, survey.present))
        if not strays or any(map(is_data, differing)) or not any(map(is_data, survey.kept)):
            return strays
        if survey.older and not survey.older.incomplete:
            return strays - self._listed().keys()
        return strays if self._together(strays).mixed else set()

    def _listed(self) -> dict[str, ManifestFile]:
        with contextlib.suppress(CheckpointError):
            return placed(self._survey.older, "") if self._survey.older else {}
        return {}

    def _together(self, siblings: set[str]) -> Condition:
        survey = self._survey
        there = {path: survey.present[path] for path in {*siblings, *survey.others, *survey.left_out}}
        if archived := self._archived(self._destination, [there[path] for path in siblings]):
            raise CheckpointError(
                f"It has to be compared with {some(archived, 2)} in {self._destination.url()}. Restore these first."
            )
        coming = {path: file for path, file in self._files.items() if path not in survey.left_out}
        return wholeness.examine_together(self._destination, there, self._source, coming, self._job)

    def _other_step(self) -> str:
        """Some formats record no step in a rank's file. Then only the folders' names can show it."""
        before = self._survey.copied_before
        names = [posixpath.basename(source.url) for source in before.sources] if before else []
        own = _STEP.search(posixpath.basename(self._source.url()))
        others = [name for name in names if own and (step := _STEP.search(name)) and int(step[1]) != int(own[1])]
        return f"Its files came from a folder named {others[0]}." if others and self._survey.faults else ""

    def _adopt(self, siblings: set[str], together: Condition) -> None:
        """List the files that stay and that no manifest lists yet, such as those that a killed run brought."""
        survey = self._survey
        unlisted = [survey.present[path] for path in sorted(siblings - survey.others.keys() - self._listed().keys())]
        files = together.with_records(file for file in unlisted if not self._destination.is_archived(file))
        spans = read_spans(self._destination, files, whole(files), *self._limits)
        together.faults += map(mismatch_in, compare_records(Sources(files), spans, self._destination)[1])
        for index, crc in file_crcs(files, spans).items():
            file = files[index]
            survey.others[file.path] = ManifestFile(file.path, file.size, f"{crc:08x}", file.version)

    def _settle_manifest(self) -> None:
        """A conversion's manifest is not lost: the source's is copied, and the other stays while its files do."""
        survey, older = self._survey, self._survey.older
        if file := survey.folder.manifest:
            own = read_manifest(self._source, "")
            survey.carried = self._source.read(file, 0, file.size) if own is None or own.verb != "migrate" else None
        listed = self._listed() if older and older.verb != "migrate" else {}
        stays = bool(listed) and all(map(self._stays_as_listed, listed.keys(), listed.values()))
        if survey.carried is None or (stays and survey.only_adds):
            survey.sealed = stays
        elif there := survey.present.get(MANIFEST_NAME):
            survey.sealed = self._destination.read(there, 0, there.size) == survey.carried
            if stays and not survey.sealed and (listed.keys() & survey.present.keys()) - self._files.keys():
                survey.conflicts.append(MANIFEST_NAME)

    def _stays_as_listed(self, path: str, listed: ManifestFile) -> bool:
        """Whether a manifest's record of a file will still be true after the copy."""
        survey = self._survey
        if path in survey.going:
            return False
        if path in survey.kept:
            return survey.kept[path].crc32 == listed.crc32
        if path not in self._files or path in survey.left_out:
            return True
        return survey.only_adds and self._files[path].size == listed.size  # A node brings a part that it lists.

    def _choose_files(self, files: list[SourceFile], resumed: set[str]) -> None:
        survey = self._survey
        if survey.conflicts:  # Entry points go first and come back last, so that nobody reads a mixture.
            again = set(filter(file_roles().is_entry_point, survey.kept))
            survey.kept = {path: file for path, file in survey.kept.items() if path not in again}
            survey.going |= again
        if self._job.overwrite and not survey.only_adds:
            survey.going |= resumed & survey.present.keys()
        survey.wanted = [file for file in files if file.path not in survey.kept and file.path not in survey.left_out]
