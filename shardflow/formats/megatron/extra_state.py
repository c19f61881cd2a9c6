"""The `_extra_state` objects that a job asks for. It fails if one is missing, and ignores any that it does not need."""

import itertools
from collections.abc import Iterator, Mapping

from shardflow.formats.megatron.keys import EXTRA_STATE, Shape, parse_key

#: Modules of Transformer Engine that have the object, although they may have no weight.
_IN_ATTENTION = ("core_attention", "q_layernorm", "k_layernorm", "kv_layernorm")


def extra_state_keys(shapes: Mapping[str, Shape]) -> Iterator[str]:
    """Yield a key for each module and each layer or expert that is stacked in its tensors."""
    modules: dict[str, Shape] = {}
    for key, shape in shapes.items():
        module, stacked = key.rpartition(".")[0], shape[: parse_key(key).stacked_axes]
        modules[module] = stacked
        if module.endswith("self_attention.linear_proj"):
            modules |= {module.removesuffix("linear_proj") + name: stacked for name in _IN_ATTENTION}
    for module, stacked in modules.items():
        whole = ".".join(map(str, stacked or (1,)))
        for index in itertools.product(*map(range, stacked or (1,))):
            yield f"{module}.{EXTRA_STATE}/shard_{'.'.join(map(str, index))}_{whole}"
