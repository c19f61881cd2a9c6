"""Which parameters each rank holds, and in what order. Megatron records neither, though its buckets depend on both."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from shardflow.checkpoint.model import Tensor
from shardflow.formats.megatron.architecture import expert_tp, size_of, stage_layers
from shardflow.formats.megatron.keys import (
    EMBEDDING,
    EXPERTS,
    OUTPUT,
    Box,
    Shape,
    count_experts,
    count_layers,
    parse_key,
    rank_boxes,
)
from shardflow.formats.megatron.proof import OptimizerError

#: One rank's parameter, as the boxes of a global tensor that it is made of.
Parameter = tuple[Box, ...]

_ATTENTION_NORM = "self_attention.linear_qkv.layer_norm_"
_ATTENTION = (
    *("core_attention", "linear_proj", "linear_qkv", "linear_q_proj", "linear_q_down_proj", "linear_q_up_proj"),
    *("linear_kv_down_proj", "linear_kv_up_proj", "q_layernorm", "k_layernorm", "kv_layernorm"),
)
#: How the names in a layer begin, in the order in which Megatron builds the modules.
_MODULES = (
    *("enorm.", "hnorm.", "eh_proj.", "input_layernorm."),
    *(f"self_attention.{name}." for name in _ATTENTION),
    *("pre_mlp_layernorm.", "mlp.linear_fc1.layer_norm_", "mlp.router.", EXPERTS),
    *("mlp.shared_experts.gate_weight", "mlp.shared_experts.", "mlp.linear_fc", "final_layernorm."),
)
_KINDS = ("layer_norm_weight", "layer_norm_bias", "weight", "bias")


class Spec(NamedTuple):
    """The ways in which layer specs differ in a rank's parameters."""

    #: The local spec builds the norm before the attention. Transformer Engine has it inside `linear_qkv`.
    norm_first: bool
    #: Grouped experts are every `linear_fc1` and then every `linear_fc2`. Sequential ones alternate.
    grouped: bool
    whole_down_projections: bool


class Ranks:
    """The parameters of every model-parallel rank. It needs only the weights' keys and shapes, and the job's sizes."""

    def __init__(self, weights: Mapping[str, Tensor], architecture: Mapping[str, Any], has_expert_optimizer: bool):
        self._shapes = {key: tensor.shape for key, tensor in weights.items() if not parse_key(key).is_buffer}
        self._dtypes = {key: tensor.dtype for key, tensor in weights.items()}
        self._pp, self._tp, self._ep = (size_of(architecture, axis) for axis in ("pipeline", "tensor", "expert"))
        self._etp, self._apart = expert_tp(architecture), has_expert_optimizer
        self._experts = count_experts(self._shapes)
        self._stages = stage_layers(architecture, count_layers(self._shapes))
        self._layers: dict[tuple[str, int | None], list[str]] = {}
        for key in self._shapes:
            self._layers.setdefault(parse_key(key)[:2], []).append(key)
        for key in self._layers.get(("", None), ()):
            if not key.startswith(("embedding.", "decoder.final_layernorm.", "output_layer.")):
                raise _unknown(key)

    def specs(self) -> list[Spec]:
        """Return the specs that could give this model different orders."""
        matters = (
            any(_ATTENTION_NORM in key for key in self._shapes),
            self._experts > self._ep,
            self._tp > 1 and any(parse_key(key).is_down_projection for key in self._shapes),
        )
        return [Spec(*choice) for choice in itertools.product(*((False, True)[: 1 + one] for one in matters))]

    def buffers(self, spec: Spec) -> dict[tuple[int, int, int], list[Parameter]]:
        """Return each buffer's parameters, by the numbers in its key: `chained`, `dp_group_idx` and `gbuf_idx`."""
        found: dict[tuple[int, int, int], list[Parameter]] = {}
        sizes = [(self._tp, 1), *[(self._etp, self._ep)] * self._apart]
        for chained, (tp, ep) in enumerate(sizes):
            for group, (pp_rank, ep_rank, tp_rank) in enumerate(itertools.product(*map(range, (self._pp, ep, tp)))):
                by_chunk_and_type: dict[tuple[int, str], list[Parameter]] = {}
                for stage in range(pp_rank, len(self._stages), self._pp):
                    for key, index in self._stage(stage, ep_rank, spec):
                        parsed = parse_key(key)
                        if not self._apart or parsed.is_expert == bool(chained):
                            whole = spec.whole_down_projections and parsed.is_down_projection
                            boxes = rank_boxes(key, self._shapes, index, *((0, 1) if whole else (tp_rank, tp)))
                            by_chunk_and_type.setdefault((stage, self._dtypes[key]), []).append(boxes)
                found |= {(chained, group, at): held for at, held in enumerate(by_chunk_and_type.values())}
        return found

    def _stage(self, stage: int, ep_rank: int, spec: Spec) -> Iterator[tuple[str, Shape]]:
        """Yield the key and the index along its stacked axes of each parameter, in the model's order."""
        is_last = stage == len(self._stages) - 1
        predicting = sorted(layer or 0 for block, layer in self._layers if block == "mtp" and is_last)
        if stage == 0 or predicting:
            yield from self._outer("embedding.")
        for layer in self._stages[stage]:
            yield from self._layer("decoder", layer, ep_rank, spec)
        if is_last:
            yield from self._outer("decoder.final_layernorm.")
            for layer in predicting:
                yield from self._layer("mtp", layer, ep_rank, spec)
            if stage and OUTPUT not in self._shapes:  # The last stage has its own copy of a tied embedding.
                yield EMBEDDING, ()
            yield from self._outer("output_layer.")

    def _outer(self, prefix: str) -> list[tuple[str, Shape]]:
        keys = (key for key in self._layers.get(("", None), ()) if key.startswith(prefix))
        return [(key, ()) for key in sorted(keys, key=lambda key: (key != EMBEDDING, key.endswith("bias")))]

    def _layer(self, block: str, layer: int, ep_rank: int, spec: Spec) -> list[tuple[str, Shape]]:
        held, placed = self._experts // self._ep, []
        for key in (*self._layers.get((block, None), ()), *self._layers.get((block, layer), ())):
            parsed = parse_key(key)
            module, within = _position(key, spec)
            for expert in range(ep_rank * held, (ep_rank + 1) * held) if parsed.is_expert else (0,):
                index = (layer,) * parsed.stacks_layers + (expert,) * parsed.is_expert
                placed.append(((module, 0 if spec.grouped else expert, within, expert), key, index))
        return [(key, index) for _, key, index in sorted(placed)]


def _position(key: str, spec: Spec) -> tuple[int, tuple[str, int]]:
    name = parse_key(key).name.removeprefix("transformer_layer.").removeprefix("mtp_model_layer.")
    owner, _, kind = name.rpartition(".")
    begins = "input_layernorm." if spec.norm_first and name.startswith(_ATTENTION_NORM) else name
    module = next((at for at, prefix in enumerate(_MODULES) if begins.startswith(prefix)), None)
    if module is None:
        raise _unknown(key)
    return module, (owner, _KINDS.index(kind) if kind in _KINDS else 0)


def _unknown(key: str) -> OptimizerError:
    return OptimizerError(f"its buckets hold no names, and the place of {key} in them is not known")
