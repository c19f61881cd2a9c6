"""Tiny models laid out as Megatron-DeepSpeed, GPT-NeoX and BigScience's fork lay them out, saved in DeepSpeed's files.

`logits` works on each tensor-parallel rank's own shards, as those frameworks do. It never merges or reorders a
weight, and shares no code with shardflow or transformers.
"""

import argparse
import json
import math
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F

VOCAB, HIDDEN, HEADS, BLOCKS = 37, 32, 4, 3
HEAD = HIDDEN // HEADS
TOKENS = torch.tensor([[3, 36, 0, 17, 17, 8, 25, 1, 30]])
#: The pipeline's numbers for the embedding and the first block, and how far the final norm is from the last block.
PLACES = {"megatron": (1, 2, 0), "neox": (0, 2, 1), "bloom": (1, 3, 1)}


@dataclass
class Model:
    framework: str
    tp: int = 1
    pp: int = 0
    tied: bool = False
    kv_heads: int = HEADS
    #: Megatron's dense_h_to_4h, or NeoX's dense_h_to_4h, linear1 or w1.
    mlp: str = "dense_h_to_4h"
    gated: bool = False
    gate_last: bool = False
    bias: bool = True
    rotary: float = 1.0
    parallel_residual: bool = False
    tanh_gelu: bool = False
    qkv_order: str = "by_head"
    #: Changes to what the run recorded. None removes a setting.
    settings: dict = field(default_factory=dict)
    theta, eps = 517.0, 3e-2

    def __post_init__(self):
        self.neox, self.bloom = self.framework == "neox", self.framework == "bloom"
        self.attention = "attention" if self.neox else "self_attention"
        self.ffn = 4 * HIDDEN if self.bloom else 20
        self.padded = -(-VOCAB // (8 * self.tp)) * 8 * self.tp
        self.scale = "scale" if self.neox and self.gated else "weight"
        self.down = {"w1": "w2", "linear1": "linear2"}.get(self.mlp, "dense_4h_to_h")
        self._random = torch.Generator().manual_seed(1)
        self.embedding = {"word_embeddings.weight": self._shards(self.padded // self.tp, HIDDEN)}
        if self.bloom:
            self.embedding |= self._norm("word_embeddings.norm.")
        self.blocks = [self._block() for _ in range(BLOCKS)]
        self.final = self._norm("norm." if self.neox else "")
        self.head = {} if self.tied else {"weight": self._shards(self.padded // self.tp, HIDDEN)}

    def _shards(self, *shape):
        return [0.3 * torch.randn(shape, generator=self._random) for _ in range(self.tp)]

    def _copies(self, *shape):
        return self._shards(*shape)[:1] * self.tp

    def _norm(self, prefix):
        norm = {prefix + self.scale: [1 + shard for shard in self._copies(HIDDEN)]}
        return norm if self.gated else norm | {f"{prefix}bias": self._copies(HIDDEN)}

    def _column(self, name, rows):
        bias = {f"{name}.bias": self._shards(rows // self.tp)} if self.bias else {}
        return {f"{name}.weight": self._shards(rows // self.tp, HIDDEN)} | bias

    def _row(self, name, columns):
        bias = {f"{name}.bias": (self._shards if self.parallel_residual else self._copies)(HIDDEN)}
        return {f"{name}.weight": self._shards(HIDDEN, columns // self.tp)} | (bias if self.bias else {})

    def _block(self):
        block = self._norm("input_layernorm.")
        block |= self._column(f"{self.attention}.query_key_value", (HEADS + 2 * self.kv_heads) * HEAD)
        block |= self._row(f"{self.attention}.dense", HIDDEN) | self._norm("post_attention_layernorm.")
        if self.mlp == "w1":
            block |= self._column("mlp.w1", self.ffn) | self._column("mlp.w3", self.ffn)
        else:
            block |= self._column(f"mlp.{self.mlp}", self.ffn * (1 + self.gated))
        return block | self._row(f"mlp.{self.down}", self.ffn)

    def _frequencies(self):
        width = int(HEAD * self.rotary)
        return self.theta ** -(torch.arange(0, width, 2) / width)

    def logits(self):
        words = self.embedding["word_embeddings.weight"]
        rows = self.padded // self.tp
        x = torch.stack([words[token // rows][token % rows] for token in TOKENS[0].tolist()])
        if self.bloom:
            x = self._normed(x, self.embedding, "word_embeddings.norm.")
        for block in self.blocks:
            attended = x + self._attend(self._normed(x, block, "input_layernorm."), block)
            inputs = self._normed(x if self.parallel_residual else attended, block, "post_attention_layernorm.")
            x = attended + self._feed_forward(inputs, block)
        x = self._normed(x, self.final, "norm." if self.neox else "")
        return torch.cat([x @ shard.T for shard in self.head.get("weight", words)], dim=-1)[None, :, :VOCAB]

    def _normed(self, x, layer, prefix):
        weight = layer[prefix + self.scale][0]
        if self.gated:
            return weight * x / (x.square().mean(-1, keepdim=True) + self.eps).sqrt()
        return F.layer_norm(x, (HIDDEN,), weight, layer[f"{prefix}bias"][0], self.eps)

    def _project(self, x, block, name, rank):
        return F.linear(x, block[f"{name}.weight"][rank], block[f"{name}.bias"][rank] if self.bias else None)

    def _reduce(self, inputs, block, name):
        """With a parallel residual, NeoX adds each rank's bias before the all-reduce."""
        total = sum(x @ weight.T for x, weight in zip(inputs, block[f"{name}.weight"], strict=True))
        biases = block.get(f"{name}.bias", [0])
        return total + (sum(biases) if self.parallel_residual else biases[0])

    def _attend(self, x, block):
        length, heads, kv_heads = len(x), HEADS // self.tp, self.kv_heads // self.tp
        positions, contexts = torch.arange(length), []
        for rank in range(self.tp):
            mixed = self._project(x, block, f"{self.attention}.query_key_value", rank)
            if self.qkv_order == "by_kind":
                parts = mixed.split([heads * HEAD, kv_heads * HEAD, kv_heads * HEAD], -1)
            elif self.neox:
                parts = mixed.view(length, heads, -1).split([HEAD, *[HEAD * kv_heads // heads] * 2], -1)
            else:
                parts = mixed.view(length, kv_heads, -1, HEAD).split([heads // kv_heads, 1, 1], -2)
            q, k, v = (part.reshape(length, -1, HEAD).transpose(0, 1) for part in parts)
            k, v = (part.repeat_interleave(heads // kv_heads, 0) for part in (k, v))
            if self.bloom:
                slopes = 2 ** (-8 * torch.arange(1, HEADS + 1) / HEADS)[rank * heads :][:heads]
                scores = q @ k.mT / math.sqrt(HEAD) + slopes[:, None, None] * positions
            else:
                scores = self._rotated(q) @ self._rotated(k).mT / math.sqrt(HEAD)
            scores = scores.masked_fill(positions[None] > positions[:, None], -math.inf)
            contexts.append((scores.softmax(-1) @ v).transpose(0, 1).flatten(1))
        return self._reduce(contexts, block, f"{self.attention}.dense")

    def _rotated(self, x):
        angles = torch.arange(x.shape[1])[:, None] * self._frequencies()
        half = angles.shape[1]
        turned = torch.complex(x[..., :half], x[..., half : 2 * half]) * torch.polar(torch.ones_like(angles), angles)
        return torch.cat([turned.real, turned.imag, x[..., 2 * half :]], dim=-1)

    def _feed_forward(self, x, block):
        inner = []
        for rank in range(self.tp):
            y = self._project(x, block, f"mlp.{self.mlp}", rank)
            if self.mlp == "w1":
                inner.append(F.silu(y) * self._project(x, block, "mlp.w3", rank))
            elif self.gated:
                first, second = y.chunk(2, -1)
                inner.append(first * F.silu(second) if self.gate_last else F.silu(first) * second)
            else:
                inner.append(F.gelu(y, approximate="tanh" if self.tanh_gelu or self.bloom else "none"))
        return self._reduce(inner, block, f"mlp.{self.down}")

    def _layers(self):
        """Each layer with parameters: its number in the pipeline, its prefix in the optimizer, and its tensors."""
        embedding, first, gap = PLACES[self.framework]
        norm = first + BLOCKS + gap
        head = {("final_linear.weight" if self.neox else "lm_head.weight"): s for s in self.head.values()}
        layers = [(embedding, self.embedding), *enumerate(self.blocks, first), (norm, self.final), (norm + 1, head)]
        if self.pp:
            prefixes = [f"{number}." for number, _ in layers]
            prefixes[0] = "tied_modules.embed." if self.tied else prefixes[0]
        elif self.neox:
            prefixes = [f"sequential.{number}." for number, _ in layers]
        else:
            inner = ["embedding", *(f"encoder.layers.{i}" for i in range(BLOCKS)), "encoder.final_layernorm"]
            prefixes = [f"language_model.{name}." for name in (*inner, "output_layer")]
            layers[-1] = norm + 1, self.head
        return [(number, prefix, layer) for (number, layer), prefix in zip(layers, prefixes, strict=True) if layer]

    def _changed(self, settings):
        return {key: value for key, value in (settings | self.settings).items() if value is not None}

    def _client_state(self):
        sizes = {"num_layers": BLOCKS, "hidden_size": HIDDEN, "num_attention_heads": HEADS}
        sizes |= {"max_position_embeddings": 16, "make_vocab_size_divisible_by": 8, "padded_vocab_size": self.padded}
        if self.neox:
            return {"args": sizes | {"tokenizer_type": "HFTokenizer", "model_parallel_size": self.tp}}
        args = sizes | {"tensor_model_parallel_size": self.tp, "pipeline_model_parallel_size": self.pp or 1}
        args |= {"kv_channels": HEAD, "ffn_hidden_size": self.ffn, "layernorm_epsilon": self.eps}
        args |= {"apply_residual_connection_post_layernorm": False, "params_dtype": torch.float32}
        if self.bloom:
            args |= {"position_embedding_type": "alibi", "embed_layernorm": True, "bias_gelu_fusion": True}
        else:
            args |= {"num_key_value_heads": self.kv_heads, "normalization": "rmsnorm", "rope_theta": self.theta}
            args |= {"use_rotary_position_embeddings": True, "rotary_percent": 1.0}
            args |= {"untie_embeddings_and_output_weights": not self.tied}
            args |= {"glu_activation": "swiglu"} if self.gate_last else {"swiglu": True}
        info = {"original_vocab_size": VOCAB, "vocabulary_parameter_patterns": [r".*word_embeddings\.weight"]}
        args = argparse.Namespace(**self._changed(args))
        return {"args": args, "checkpoint_version": 3.0, "universal_checkpoint_info": info}

    def _neox_config(self):
        config = {"pos-emb": "rotary", "rotary-pct": self.rotary, "rotary_emb_base": self.theta}
        config |= {"no-weight-tying": not self.tied, "gpt-j-residual": self.parallel_residual}
        config |= {"bias-gelu-fusion": self.tanh_gelu, "attention-config": [[["flash"], BLOCKS]]}
        if self.gated:
            config |= {"norm": "rmsnorm", "rms_norm_epsilon": self.eps, "num_kv_heads": self.kv_heads}
            config |= {"activation": "silu" if self.mlp == "w1" else "swiglu"}
        else:
            config |= {"layernorm_epsilon": self.eps}
        lines = (f"  {json.dumps(key)}: {json.dumps(value)}," for key, value in self._changed(config).items())
        return "\n".join(["{", "  # model settings", *lines, "}"])

    def save(self, root):
        """ZeRO-1 in fp32 on one data-parallel rank. Each first moment is twice its weight, and each second thrice."""
        tag = root / "global_step5"
        tag.mkdir(parents=True)
        (root / "latest").write_text(tag.name)
        if self.neox:
            (tag / "configs").mkdir()
            (tag / "configs" / "model.yml").write_text(self._neox_config())
        layers = self._layers()
        stages = [layers[:3], layers[:1] * self.tied + layers[3:]] if self.pp == 2 else [layers]
        for rank in range(self.tp):
            states = {}
            for number, prefix, layer in layers:
                state = {name: shards[rank].clone() for name, shards in layer.items()}
                if self.neox and any(layer is block for block in self.blocks):
                    state["attention.rotary_emb.inv_freq"] = self._frequencies()
                states |= {prefix + name: tensor for name, tensor in state.items()}
                if self.pp:
                    torch.save(state, tag / f"layer_{number:02}-model_{rank:02}-model_states.pt")
            for index, stage in enumerate(stages):
                trained = {prefix + name: states[prefix + name] for _, prefix, layer in stage for name in layer}
                self._save_rank(tag, f"mp_rank_{index * self.tp + rank:02}", trained, states)
        return root

    def _save_rank(self, tag, name, trained, states):
        config = {"zero_optimization": {"stage": 1}, "train_batch_size": 4}
        model = {"module": None if self.pp else states, "param_shapes": [{n: t.shape for n, t in trained.items()}]}
        model |= {"buffer_names": [] if self.pp else [name for name in states if name not in trained]}
        model |= {"dp_world_size": 1, "mp_world_size": self.tp * (self.pp or 1), "global_steps": 5, "ds_config": config}
        torch.save(model | self._client_state(), tag / f"{name}_model_states.pt")
        flat = torch.cat([tensor.flatten() for tensor in trained.values()])
        adam = {"state": {0: {"step": 5, "exp_avg": 2 * flat, "exp_avg_sq": 3 * flat}}}
        zero = {"zero_stage": 1, "partition_count": [1], "group_paddings": [0]}
        zero |= {"single_partition_of_fp32_groups": [flat]}
        zero |= {"base_optimizer_state": adam | {"param_groups": [{"lr": 0.1, "params": [0]}]}}
        torch.save({"optimizer_state_dict": zero, "ds_config": config}, tag / f"zero_pp_rank_0_{name}_optim_states.pt")


def megatron_llama(**options):
    return Model("megatron", **{"gated": True, "bias": False} | options)


def neox_llama(**options):
    return Model("neox", **{"gated": True, "bias": False, "mlp": "linear1", "gate_last": True} | options)


def neox(**options):
    return Model("neox", **{"rotary": 0.5} | options)


def bloom(**options):
    return Model("bloom", tied=True, **options)
