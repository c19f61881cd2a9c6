"""Which entries of a state dict are parameters, as `model.parameters()` gives them to an optimizer."""

import fnmatch
import re
from collections.abc import Hashable, Mapping
from typing import Any

from shardflow.containers.distributed_tensors.reader import Shape
from shardflow.containers.stored import Stored
from shardflow.options.formats import Reading

_HEAD = re.compile(r"(.+\.)?(lm_head|embed_out|output|head)(\.base_layer)?\.weight")
_EMBEDDING = re.compile(r".*(emb|wte).*\.weight")
_BUFFER_ENDINGS = ("running_mean", "running_var", "inv_freq", "e_score_correction_bias")


def looks_like_buffer(name: str, dtype: str) -> bool:
    """For a source that does not record it. FSDP cuts parameters, and leaves buffers whole."""
    return "float" not in dtype or name.endswith(_BUFFER_ENDINGS)


def head_ties(module: Mapping[str, Any], config: Mapping[str, Any]) -> list[tuple[str, str]]:
    """Return the output head with the embedding whose checksums it has. FSDP1 saves a tied head as a copy."""
    tensors = {name: value for name, value in module.items() if isinstance(value, Stored)}
    tied = config.get("tie_word_embeddings")
    if tied is False:
        return []
    return [
        (head, name)
        for head in filter(_HEAD.fullmatch, tensors)
        for name in filter(_EMBEDDING.fullmatch, tensors)
        if name != head and (tensors[head].shape, tensors[head].digest) == (tensors[name].shape, tensors[name].digest)
        if tensors[head].digest or tied  # With no checksums, the values are compared when the tie is made.
    ]


def parameter_shapes(module: Mapping[str, Any], reading: Reading) -> dict[str, Shape]:
    """Return the parameters in the model's order. A tied one counts once, under the name that comes first."""
    tensors = {name: value for name, value in module.items() if isinstance(value, Stored)}
    any_is_cut = any(tensor.sharded for tensor in tensors.values())
    tied = dict(reading.tie)
    first: dict[Hashable, str] = {}
    for name, tensor in tensors.items():
        is_buffer = not tensor.sharded if any_is_cut else looks_like_buffer(name, tensor.dtype)
        if not is_buffer and not any(fnmatch.fnmatchcase(name, pattern) for pattern in reading.buffers):
            first.setdefault(name if 0 in tensor.shape else tensors.get(tied.get(name, name), tensor).place, name)
    return {name: tensors[name].shape for name in first.values()}
