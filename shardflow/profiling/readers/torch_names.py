"""The roles of the names that torch and the GPU's runtime give their events, in torch's traces and in Nsight's."""

import re

from shardflow.profiling.analysis.communication_names import Patterns
from shardflow.profiling.trace import SERVER_STEP_NAME, STEP_NAME, Role

#: The operators that multiply matrices, and which of their inputs is the left one.
PRODUCTS = {"aten::mm": 0, "aten::bmm": 0, "aten::_scaled_mm": 0, "aten::addmm": 1, "aten::baddbmm": 1}
_HOST_BACKENDS = re.compile(r"(gloo|mpi):\w")
_DEVICE_BACKENDS = re.compile(r"[nrxh]ccl:\w|(symm_mem|_C_custom_ar)::\w*(all_reduce|all_gather|reduce_scatter)")
_WITH_PEER = ("c10d::broadcast_", "c10d::send", "c10d::recv_", "c10d::reduce_", "c10d::gather_", "c10d::scatter_")
_MAY_BLOCK = re.compile(r"(?!.*Launch).*(Synchronize|Memcpy|Malloc|Alloc|Free)")
_LAUNCHES_NOTHING = re.compile(r"(?!.*Launch).*(Event|Stream[A-Z]|Get|Memset|Occupancy|Attribute)")


def host_role(patterns: Patterns, is_annotation: bool, name: str) -> Role:
    if STEP_NAME.match(name):
        return Role.STEP
    is_added = patterns.is_added(name)
    if _HOST_BACKENDS.match(name):
        return Role.HOST_CALL
    if _DEVICE_BACKENDS.match(name):
        return Role.DEVICE_CALL
    if name == "record_param_comms":
        return Role.CALL_RECORD
    if name in _WITH_PEER:
        return Role.CALL_OPERATOR
    if is_added and not name.startswith("c10d::"):  # Those are counted by their backend's range.
        return Role.CALL
    if name.startswith("aten::"):
        return Role.OPERATOR
    if SERVER_STEP_NAME.match(name):
        return Role.SERVER_STEP
    # Old versions of torch have no category for annotations. Its own are like `Optimizer.step#SGD.step`.
    return Role.ANNOTATION if is_annotation or "#" in name else Role.LONG_RANGE


def kernel_role(patterns: Patterns, name: str) -> Role:
    return Role.COMMUNICATION_KERNEL if patterns.is_communication_kernel(name) else Role.KERNEL


def runtime_role(name: str) -> Role:
    if _MAY_BLOCK.match(name):
        return Role.LONG_RANGE
    return Role.IGNORED if _LAUNCHES_NOTHING.match(name) else Role.LAUNCH
