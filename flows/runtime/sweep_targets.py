"""Where a sweep's results go: for each step, a root, and each checkpoint's place under it."""

import dataclasses
import posixpath
from typing import Any

from shardflow.flows.runtime.base import with_credentials
from shardflow.flows.runtime.steps import Parameters, check_parameters, steps_of
from shardflow.formats.candidate import Candidate
from shardflow.options.checks import address
from shardflow.storage import addresses
from shardflow.storage.base import Store
from shardflow.storage.snapshot import Snapshot
from shardflow.storage.urls import open_store
from shardflow.sweeping.results import Wanted, copy_folder
from shardflow.sweeping.settings_files import SettingsFile, settings_of
from shardflow.tasks.blocks import with_blocks_read


@dataclasses.dataclass(frozen=True)
class Target:
    step: str
    root: str
    store: Store
    #: Whether the root is shared with other steps, so that each has a folder of its name in a checkpoint's.
    shared: bool
    #: What a manifest of this step would record.
    options: dict[str, Any]
    overwrite: bool
    #: The files of settings that those options name, as they were when the sweep began.
    settings: dict[str, SettingsFile]

    def _path(self, candidate: Candidate, given: str) -> str:
        if self.shared:
            return posixpath.join(candidate.path, self.step)
        # A copy brings the tag's folder along.
        return copy_folder(candidate, given) if self.step == "migrate" else candidate.path

    def url(self, candidate: Candidate, given: str) -> str:
        path = self._path(candidate, given)
        return addresses.join(self.root, path) if path else self.root

    def result_url(self, candidate: Candidate, given: str) -> str:
        """Where the checkpoint itself ends up, which for a copy can be further down than `url`."""
        inner = candidate.path.removeprefix(copy_folder(candidate, given)).lstrip("/") if self.step == "migrate" else ""
        return addresses.join(self.url(candidate, given), inner) if inner else self.url(candidate, given)

    def place(self, candidate: Candidate, given: str) -> Store:
        return self.store.child(self._path(candidate, given))

    def wanted(self, candidate: Candidate, given: str) -> Wanted:
        """The result as it is now. Each of its folders is listed once."""
        if self.shared and self.step == "migrate":  # It gets `latest` only while that names it.
            candidate = dataclasses.replace(candidate, pointers=[])
        place = Snapshot(self.place(candidate, given))
        return Wanted(self.step, place, self.options, copy_folder(candidate, given), self.settings)


def targets_of(verb: str, parameters: Parameters) -> dict[str, Target]:
    steps = steps_of(parameters) if verb == "post_training" else {verb: parameters}
    steps.pop("validate", None)
    targets = {}
    for step, own in steps.items():
        section = parameters.get(step)
        shared = step != verb and not (isinstance(section, dict) and section.get("destination"))
        root = address((parameters if shared else own)["destination"], "destination")
        store = open_store(root, with_blocks_read(own.get("destination_options") or {}))
        job = check_parameters(step, with_credentials(own)) if step in ("export", "reshape") else None
        options, settings = (job.options, settings_of(job)) if job else ({}, {})
        targets[step] = Target(step, root, store, shared, options, bool(own.get("overwrite")), settings)
    return targets
