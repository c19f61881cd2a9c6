"""Reshape and export distributed training checkpoints, bucket to bucket, bit for bit, in fixed memory.

The names in `__all__`, and the flows in `shardflow.flows`, are the public API. The rest may change.
"""

import importlib
from typing import TYPE_CHECKING, Any

from shardflow.errors import CheckpointError, DestinationError, PlacementError, ShardflowError, StorageError, UsageError
from shardflow.version import VERSION

if TYPE_CHECKING:
    from shardflow.api import export, inspect, read_tensor, reshape
    from shardflow.checkpoint.topology import Topology
    from shardflow.events import notify
    from shardflow.placement.result import PlacedRank, PlacementResult
    from shardflow.profiling.result import ProfileResult
    from shardflow.relaunching.result import RelaunchResult
    from shardflow.sweeping.report import Outcome, Outcomes
    from shardflow.trainer.files import TrainerResult
    from shardflow.transfer.checking.report import Difference, Verification
    from shardflow.transfer.checking.validation import Validation
    from shardflow.transfer.inspection import CheckpointInfo, TensorInfo
    from shardflow.transfer.migration.migration import MigratedFolder, Migration
    from shardflow.transfer.result import Result, ResultFile
    from shardflow.verbs.migrate import migrate
    from shardflow.verbs.place import place
    from shardflow.verbs.profile import profile
    from shardflow.verbs.relaunch import relaunch
    from shardflow.verbs.run import run, serve, sweep
    from shardflow.verbs.trainer import read_trainer, write_trainer
    from shardflow.verbs.validate import validate
    from shardflow.verbs.verify import verify

__version__ = VERSION
__all__ = [
    "CheckpointError",
    "CheckpointInfo",
    "DestinationError",
    "Difference",
    "MigratedFolder",
    "Migration",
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
    "export",
    "inspect",
    "migrate",
    "notify",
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
_HOMES = {
    **dict.fromkeys(("export", "inspect", "read_tensor", "reshape"), "shardflow.api"),
    **dict.fromkeys(("CheckpointInfo", "TensorInfo"), "shardflow.transfer.inspection"),
    **dict.fromkeys(("Result", "ResultFile"), "shardflow.transfer.result"),
    **dict.fromkeys(("run", "sweep", "serve"), "shardflow.verbs.run"),
    **dict.fromkeys(("Outcome", "Outcomes"), "shardflow.sweeping.report"),
    "notify": "shardflow.events",
    "profile": "shardflow.verbs.profile",
    "ProfileResult": "shardflow.profiling.result",
    **dict.fromkeys(("PlacedRank", "PlacementResult"), "shardflow.placement.result"),
    **dict.fromkeys(("read_trainer", "write_trainer"), "shardflow.verbs.trainer"),
    "place": "shardflow.verbs.place",
    "relaunch": "shardflow.verbs.relaunch",
    "RelaunchResult": "shardflow.relaunching.result",
    "TrainerResult": "shardflow.trainer.files",
    "Topology": "shardflow.checkpoint.topology",
    "Difference": "shardflow.transfer.checking.report",
    "Verification": "shardflow.transfer.checking.report",
    "Validation": "shardflow.transfer.checking.validation",
    "MigratedFolder": "shardflow.transfer.migration.migration",
    "Migration": "shardflow.transfer.migration.migration",
    "migrate": "shardflow.verbs.migrate",
    "validate": "shardflow.verbs.validate",
    "verify": "shardflow.verbs.verify",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'shardflow' has no attribute {name!r}")
        return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
