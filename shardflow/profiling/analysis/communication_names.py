"""Tells from a kernel's or an operator's name whether it communicates, and which collective it is."""

import functools
import re
from collections.abc import Sequence

# Case matters: `FuncClamp` holds the same letters. DeepEP's namespace is `deep_ep` or `dpsk::ep`.
_COMMUNICATION_KERNEL = re.compile(
    r"nccl|NCCL|Nccl|(?<![A-Za-z])(?i:[rx]ccl|oneccl|msccl)|[RX]ccl|ep::int(?:er|ra)node"
    # The collectives of torch's symmetric memory, vLLM, SGLang, FlashInfer, TensorRT-LLM and Transformer Engine.
    r"|multimem_(?:all_|one_shot)|(?i:(?:one|two)_?shot_?all_?reduce)|cross_device_reduce|allreduce_fusion"
    r"|quickreduce::|userbuffers_fp16_sum|kuserbuffers_(?:push|pull)"
)
# The first match decides, because `reducescatter` also contains `reduce` and `scatter`.
_KINDS = {
    "epinternode": "all_to_all",
    "epintranode": "all_to_all",
    "crossdevicereduce": "all_reduce",
    "barrier": "barrier",
    "reducescatter": "reduce_scatter",
    "allreduce": "all_reduce",
    "allgather": "all_gather",
    "alltoall": "all_to_all",
    "sendrecv": "send_recv",
    "broadcast": "broadcast",
    "send": "send",
    "recv": "recv",
    "gather": "gather",
    "scatter": "scatter",
    "reduce": "reduce",
}
POINT_TO_POINT = ("send", "recv", "send_recv")
ROOTED = ("broadcast", "reduce", "gather", "scatter")


@functools.lru_cache(maxsize=4096)
def kind_of(name: str) -> str | None:
    name = name.replace("(anonymous namespace)", "")
    letters = re.sub(r"[^a-z]", "", re.split(r"[(<]", name, maxsplit=1)[0].lower())
    return next((kind for word, kind in _KINDS.items() if word in letters), None)


class Patterns:
    """The names that count as communication: the known ones, and those that the user adds."""

    def __init__(self, added: Sequence[str] = ()) -> None:
        self._added = [re.compile(pattern, re.IGNORECASE) for pattern in added]
        self.matched: set[str] = set()

    def is_added(self, name: str) -> bool:
        found = {pattern.pattern for pattern in self._added if pattern.search(name)}
        self.matched |= found
        return bool(found)

    def is_communication_kernel(self, name: str) -> bool:
        return self.is_added(name) or bool(_COMMUNICATION_KERNEL.search(name))
