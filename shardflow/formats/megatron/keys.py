"""What a `torch_dist` key says about its tensor: its layer, its stacked axes, and how tensor parallelism cuts it."""

import functools
import re
from collections.abc import Mapping
from typing import NamedTuple

Shape = tuple[int, ...]
EMBEDDING, OUTPUT = "embedding.word_embeddings.weight", "output_layer.weight"
EXPERTS = "mlp.experts.experts."
EXTRA_STATE = "_extra_state"

_IN_LAYER = re.compile(r"(?:.*\.)?(decoder|mtp)\.layers\.(?:([0-9]+)\.)?(.+)")
_BY_ROWS = re.compile(
    r"(?:.*\.)?(linear_(qkv|fc1|q_proj|(q|kv)_(down|up)_proj)|eh_proj|word_embeddings|output_layer)\.(weight|bias)"
    r"|.*\.softmax_offset"
)
_BY_COLUMNS = re.compile(r".*\.linear_(proj|fc2)\.weight")


class Key(NamedTuple):
    """`decoder.layers.3.mlp.router.weight` has the block `decoder`, the layer 3 and the name `mlp.router.weight`."""

    #: Empty outside the layers, where `name` is the whole key.
    block: str
    #: None where the layers are stacked on the first axis.
    layer: int | None
    name: str

    @property
    def stacks_layers(self) -> bool:
        return bool(self.block) and self.layer is None

    @property
    def is_expert(self) -> bool:
        return EXPERTS in self.name

    @property
    def stacked_axes(self) -> int:
        return self.stacks_layers + self.is_expert

    @property
    def is_buffer(self) -> bool:
        return self.name.endswith(("router.expert_bias", "router.local_tokens_per_expert"))

    @property
    def is_vocabulary(self) -> bool:
        return not self.block and self.name.endswith((EMBEDDING, OUTPUT))

    @property
    def is_down_projection(self) -> bool:
        """MLA's, which Transformer Engine keeps whole on every rank and the local spec splits."""
        return self.name.endswith("_down_proj.weight")

    @property
    def split_axis(self) -> int | None:
        """The axis of one layer's or one expert's tensor that tensor parallelism cuts. None for a copy."""
        return 0 if _BY_ROWS.fullmatch(self.name) else 1 if _BY_COLUMNS.fullmatch(self.name) else None


@functools.lru_cache(maxsize=1 << 14)
def parse_key(key: str) -> Key:
    match = _IN_LAYER.fullmatch(key)
    return Key(match[1], None if match[2] is None else int(match[2]), match[3]) if match else Key("", None, key)


class Box(NamedTuple):
    """A box of the global tensor `key`."""

    key: str
    corner: Shape
    sizes: Shape


def is_gated(key: str, shapes: Mapping[str, Shape]) -> bool:
    """Whether it is a `linear_fc1` of all gate rows and then all up rows, and so twice as wide as its `linear_fc2`."""
    module, _, kind = key.rpartition("linear_fc1.")
    second = shapes.get(f"{module}linear_fc2.weight")
    return (
        kind in ("weight", "bias") and second is not None and shapes[key][parse_key(key).stacked_axes] == 2 * second[-1]
    )


def rank_boxes(key: str, shapes: Mapping[str, Shape], index: Shape, rank: int, ranks: int) -> tuple[Box, ...]:
    """Return what one of `ranks` tensor-parallel ranks holds of the layer or expert at `index`, in its own order.

    That is one box, or for a gated `linear_fc1` the rank's gate rows and then its up rows.
    """
    shape, split = shapes[key], parse_key(key).split_axis
    corner, sizes = [*index, *(0 for _ in shape[len(index) :])], [*(1 for _ in index), *shape[len(index) :]]
    if split is None:
        return (Box(key, tuple(corner), tuple(sizes)),)
    axis, halves, boxes = len(index) + split, 1 + is_gated(key, shapes), []
    sizes[axis] //= halves * ranks
    for half in range(halves):
        corner[axis] = (half * ranks + rank) * sizes[axis]
        boxes.append(Box(key, tuple(corner), tuple(sizes)))
    return tuple(boxes)


def count_layers(shapes: Mapping[str, Shape]) -> int:
    keys = ((parse_key(key), shape) for key, shape in shapes.items())
    counts = (shape[0] if key.layer is None else key.layer + 1 for key, shape in keys if key.block == "decoder")
    return max(counts, default=0)


def count_experts(shapes: Mapping[str, Shape]) -> int:
    keys = ((parse_key(key), shape) for key, shape in shapes.items())
    return max((shape[key.stacks_layers] for key, shape in keys if key.is_expert), default=0)
