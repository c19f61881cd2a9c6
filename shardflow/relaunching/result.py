"""What `relaunch` returns, and `--json` prints."""

from dataclasses import dataclass

from shardflow.checkpoint.topology import Topology
from shardflow.placement.result import PlacementResult
from shardflow.transfer.result import Result, Status
from shardflow.transfer.timing import Timed


@dataclass(frozen=True)
class RelaunchResult(Timed):
    """`destination` is what the job gives to `load_checkpoint`, and `ds_config` the config that it must use."""

    status: Status
    destination: str
    summary: str
    topology: Topology
    ep: int
    global_batch: int
    micro_batch: int
    gradient_accumulation_steps: int
    ds_config: str
    checkpoint: Result
    placement: PlacementResult
    notes: tuple[str, ...]
    warnings: tuple[str, ...]
    flow_run: str | None = None
    #: The weights, the gradients and the optimizer's state on each GPU. Activations come on top.
    memory_bytes_per_gpu: int = 0
