"""Where a sweep's results go: for each step, a root, and each checkpoint's place under it."""

import dataclasses
import posixpath
from typing import Any

from shardflow.flows.runtime.steps import Parameters, check_parameters, steps_of
from shardflow.formats.candidate import Candidate
from shardflow.options.checks import address
from shardflow.storage import addresses
from shardflow.storage.base import Store
from shardflow.storage.urls import open_store
from shardflow.sweeping.results import Wanted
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

    def _path(self, candidate: Candidate, given: str) -> str:
        if self.shared:
            return posixpath.join(candidate.path, self.step)
        return given if self.step == "migrate" else candidate.path  # A copy brings the tag's folder along.

    def url(self, candidate: Candidate, given: str) -> str:
        path = self._path(candidate, given)
        return addresses.join(self.root, path) if path else self.root

    def wanted(self, candidate: Candidate, given: str) -> Wanted:
        if self.shared and self.step == "migrate":  # It gets `latest` only while that names it.
            candidate = dataclasses.replace(candidate, pointers=[])
        return Wanted(self.step, self.store.child(self._path(candidate, given)), self.options, given)


def targets_of(verb: str, parameters: Parameters) -> dict[str, Target]:
    steps = steps_of(parameters) if verb == "post_training" else {verb: parameters}
    steps.pop("validate", None)
    targets = {}
    for step, own in steps.items():
        section = parameters.get(step)
        shared = step != verb and not (isinstance(section, dict) and section.get("destination"))
        root = address((parameters if shared else own)["destination"], "destination")
        store = open_store(root, with_blocks_read(own.get("destination_options") or {}))
        job = check_parameters(step, own) if step in ("export", "reshape") else None
        options = job.options if job else {}
        targets[step] = Target(step, root, store, shared, options, bool(own.get("overwrite")))
    return targets
