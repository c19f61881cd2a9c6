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
    from shardflow.profiling.result import ProfileResult
    from shardflow.transfer.inspection import CheckpointInfo, TensorInfo
    from shardflow.transfer.result import Result, ResultFile
    from shardflow.verbs.profile import profile

__version__ = VERSION
__all__ = [
    "CheckpointError",
    "CheckpointInfo",
    "DestinationError",
    "PlacementError",
    "ProfileResult",
    "Result",
    "ResultFile",
    "ShardflowError",
    "StorageError",
    "TensorInfo",
    "Topology",
    "UsageError",
    "export",
    "inspect",
    "profile",
    "read_tensor",
    "reshape",
]

# Loaded on first use, so that `shardflow --help` does not wait for numpy.
_HOMES = {
    **dict.fromkeys(("export", "inspect", "read_tensor", "reshape"), "shardflow.api"),
    **dict.fromkeys(("CheckpointInfo", "TensorInfo"), "shardflow.transfer.inspection"),
    **dict.fromkeys(("Result", "ResultFile"), "shardflow.transfer.result"),
    "profile": "shardflow.verbs.profile",
    "ProfileResult": "shardflow.profiling.result",
    "Topology": "shardflow.checkpoint.topology",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'shardflow' has no attribute {name!r}")
        return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
