"""A communication op, and the names that frameworks have for ops and element types."""

import enum
import re
from dataclasses import dataclass


class Kind(enum.StrEnum):
    ALL_REDUCE = "all_reduce"
    ALL_GATHER = "all_gather"
    REDUCE_SCATTER = "reduce_scatter"
    ALL_TO_ALL = "all_to_all"
    BROADCAST = "broadcast"
    REDUCE = "reduce"
    GATHER = "gather"
    SCATTER = "scatter"
    SEND = "send"
    RECV = "recv"
    BARRIER = "barrier"


ROOTED = (Kind.BROADCAST, Kind.REDUCE, Kind.GATHER, Kind.SCATTER)
POINT_TO_POINT = (Kind.SEND, Kind.RECV)


@dataclass(frozen=True)
class Op:
    """One rank's part in an op. `size` is the bytes of its input, and `peer` the root or the other end."""

    kind: Kind
    size: float
    group: tuple[int, ...] = ()
    peer: int | None = None
    count: float = 1
    #: An uneven all-to-all's bytes for each member of the group.
    splits: tuple[int, ...] = ()
    #: As the user spelled it.
    name: str = ""


_REDUCTIONS = ("sum", "min", "max", "prod", "avg")
_SPELLINGS = {
    Kind.ALL_REDUCE: "allreduce_coalesced mp_allreduce_sum " + " ".join(f"c_allreduce_{how}" for how in _REDUCTIONS),
    Kind.ALL_GATHER: "c_allgather c_concat partial_allgather all_gather_into_tensor all_gather_single allgather_base "
    "all_gather_tensor allgather_coalesced allgather_into_tensor_coalesced",
    Kind.REDUCE_SCATTER: "c_reducescatter reduce_scatter_tensor reduce_scatter_single reduce_scatter_base "
    "reduce_scatter_tensor_coalesced",
    Kind.ALL_TO_ALL: "c_alltoall all_to_all_single alltoall_base all_to_allv global_scatter global_gather",
    Kind.BROADCAST: "c_broadcast",
    Kind.REDUCE: " ".join(f"c_reduce_{how}" for how in _REDUCTIONS),
    Kind.SCATTER: "c_scatter",
    Kind.SEND: "send_v2 p_send partial_send isend",
    Kind.RECV: "recv_v2 p_recv partial_recv irecv",
}
OP_NAMES = {name: kind for kind in Kind for name in (kind.value, *_SPELLINGS.get(kind, "").split())}
_NAMESPACE = re.compile(r"(pd_op|paddle\.distributed|torch\.distributed|dist)\.|(c10d|_c10d_functional)::|(nccl|gloo):")
_BY_LETTERS = {name.replace("_", ""): kind for name, kind in OP_NAMES.items()}


def kind_named(name: str) -> Kind | None:
    """`all_reduce`, `c_allreduce_sum`, `c10d::allreduce_`, `nccl:all_reduce`, `AllReduce`, ..."""
    return _BY_LETTERS.get(re.sub(r"[-_ ]", "", _NAMESPACE.sub("", name.strip().lower(), count=1)))


DTYPE_BYTES = {
    name: size
    for size, names in {
        1: "int8 uint8 bool byte char float8 fp8 float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz",
        2: "float16 bfloat16 int16 uint16 fp16 bf16 half short",
        4: "float32 int32 uint32 fp32 float int",
        8: "float64 int64 uint64 complex64 fp64 double long",
        16: "complex128",
    }.items()
    for name in names.split()
}


def dtype_bytes(name: str) -> int | None:
    return DTYPE_BYTES.get(re.sub(r"^(torch|paddle|np|numpy|vartype|datatype)\.", "", name.strip().lower()))
