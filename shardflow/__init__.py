"""Reshape and export distributed training checkpoints, bucket to bucket, bit for bit, in fixed memory.

The names in `__all__`, and the flows in `shardflow.flows`, are the public API. The rest may change.
"""

import importlib
from typing import TYPE_CHECKING, Any

from shardflow.errors import CheckpointError, DestinationError, PlacementError, ShardflowError, StorageError, UsageError
from shardflow.version import VERSION

if TYPE_CHECKING:
    from shardflow.checking.changes import Change, Diff
    from shardflow.checking.inspection import CheckpointInfo, TensorInfo
    from shardflow.checking.report import Difference, NotCompared, Verification
    from shardflow.checking.validation import Validation
    from shardflow.checkpoint.topology import Topology
    from shardflow.events import notify
    from shardflow.migration.copying import MigratedFolder, Migration
    from shardflow.placement.result import PlacedRank, PlacementResult
    from shardflow.profiling.result import ProfileResult
    from shardflow.relaunching.result import RelaunchResult
    from shardflow.sweeping.listing import CheckpointList, ListedCheckpoint
    from shardflow.sweeping.report import Outcome, Outcomes
    from shardflow.trainer.files import TrainerResult
    from shardflow.transfer.result import Result, ResultFile
    from shardflow.verbs.average import average
    from shardflow.verbs.convert import export, reshape
    from shardflow.verbs.diff import diff
    from shardflow.verbs.inspect import inspect, read_tensor
    from shardflow.verbs.list import list_checkpoints
    from shardflow.verbs.migrate import migrate
    from shardflow.verbs.open_checkpoint import open_checkpoint
    from shardflow.verbs.place import place
    from shardflow.verbs.profile import profile
    from shardflow.verbs.relaunch import relaunch
    from shardflow.verbs.run import run, serve, sweep
    from shardflow.verbs.trainer import read_trainer, write_trainer
    from shardflow.verbs.validate import validate
    from shardflow.verbs.verify import verify

__version__ = VERSION
__all__ = [
    "Change",
    "CheckpointError",
    "CheckpointInfo",
    "CheckpointList",
    "DestinationError",
    "Diff",
    "Difference",
    "ListedCheckpoint",
    "MigratedFolder",
    "Migration",
    "NotCompared",
    "Outcome",
    "Outcomes",
    "PlacedRank",
    "PlacementError",
    "PlacementResult",
    "ProfileResult",
    "RelaunchResult",
    "Result",
    "ResultFile",
    "ShardflowError",
    "StorageError",
    "TensorInfo",
    "Topology",
    "TrainerResult",
    "UsageError",
    "Validation",
    "Verification",
    "average",
    "diff",
    "export",
    "inspect",
    "list_checkpoints",
    "migrate",
    "notify",
    "open_checkpoint",
    "place",
    "profile",
    "read_tensor",
    "read_trainer",
    "relaunch",
    "reshape",
    "run",
    "serve",
    "sweep",
    "validate",
    "verify",
    "write_trainer",
]

# Loaded on first use, so that `shardflow --help` does not wait for numpy.
_NAMES = {
    "checkpoint.topology": "Topology",
    "events": "notify",
    "placement.result": "PlacedRank PlacementResult",
    "profiling.result": "ProfileResult",
    "relaunching.result": "RelaunchResult",
    "sweeping.listing": "CheckpointList ListedCheckpoint",
    "sweeping.report": "Outcome Outcomes",
    "trainer.files": "TrainerResult",
    "checking.report": "Difference NotCompared Verification",
    "checking.validation": "Validation",
    "checking.inspection": "CheckpointInfo TensorInfo",
    "migration.copying": "MigratedFolder Migration",
    "transfer.result": "Result ResultFile",
    "verbs.average": "average",
    "verbs.convert": "export reshape",
    "checking.changes": "Change Diff",
    "verbs.diff": "diff",
    "verbs.open_checkpoint": "open_checkpoint",
    "verbs.inspect": "inspect read_tensor",
    "verbs.list": "list_checkpoints",
    "verbs.migrate": "migrate",
    "verbs.place": "place",
    "verbs.profile": "profile",
    "verbs.relaunch": "relaunch",
    "verbs.run": "run serve sweep",
    "verbs.trainer": "read_trainer write_trainer",
    "verbs.validate": "validate",
    "verbs.verify": "verify",
}
_HOMES = {name: f"shardflow.{module}" for module, names in _NAMES.items() for name in names.split()}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'shardflow' has no attribute {name!r}")
        return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
