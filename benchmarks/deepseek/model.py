"""DeepSeek-V3's sizes, and its tensors under the names of the hub and of Megatron."""

from typing import Any, NamedTuple

Shape = tuple[int, ...]
HIDDEN, INNER, EXPERT_INNER, HEADS = 7168, 18_432, 2048, 128
QUERY_RANK, KEY_RANK, PLAIN_DIM, ROTARY_DIM, VALUE_DIM = 1536, 512, 128, 64, 128


class Parameter(NamedTuple):
    """One of Megatron's tensors, or one expert's share of it. It is the hub's `parts`, one below the other."""

    key: str
    parts: tuple[str, ...]
    #: Of each part.
    shape: Shape
    expert: int | None = None

    @property
    def is_buffer(self) -> bool:
        return self.key.endswith("expert_bias")

    @property
    def is_linear(self) -> bool:
        """Whether it is the weight of a layer's linear module, which the hub has in FP8."""
        return ".linear_" in self.key and len(self.shape) == 2


class Model(NamedTuple):
    layers: int = 61
    dense_layers: int = 3
    experts: int = 256
    vocabulary: int = 129_280

    def parameters(self, layers: range | None = None) -> list[Parameter]:
        """Return the whole model's, or one pipeline stage's, in the order in which Megatron builds them."""
        layers, table = layers or range(self.layers), (self.vocabulary, HIDDEN)
        found = [Parameter("embedding.word_embeddings.weight", ("model.embed_tokens.weight",), table)] * (0 in layers)
        found += [
            one._replace(
                key=f"decoder.layers.{layer}.{one.key}", parts=tuple(f"model.layers.{layer}.{p}" for p in one.parts)
            )
            for layer in layers
            for one in (*_ATTENTION, *(_DENSE if layer < self.dense_layers else self._sparse()))
        ]
        if layers.stop == self.layers:
            found.append(Parameter("decoder.final_layernorm.weight", ("model.norm.weight",), (HIDDEN,)))
            found.append(Parameter("output_layer.weight", ("lm_head.weight",), table))
        return found

    def _sparse(self) -> list[Parameter]:
        experts = [
            one._replace(expert=number)
            for number in range(self.experts)
            for one in _mlp("mlp.experts.experts", f"mlp.experts.{number}", EXPERT_INNER)
        ]
        return [
            Parameter("pre_mlp_layernorm.weight", ("post_attention_layernorm.weight",), (HIDDEN,)),
            Parameter("mlp.router.weight", ("mlp.gate.weight",), (self.experts, HIDDEN)),
            Parameter("mlp.router.expert_bias", ("mlp.gate.e_score_correction_bias",), (self.experts,)),
            *experts[::2],
            *experts[1::2],
            *_mlp("mlp.shared_experts", "mlp.shared_experts", EXPERT_INNER),
        ]

    def routing(self) -> tuple[int, int, int]:
        """Return the number of groups of experts, and how many groups and experts a token picks."""
        return (8, 4, 8) if self.experts >= 16 else (1, 1, 2)

    def hub_config(self) -> dict[str, Any]:
        yarn = {"type": "yarn", "factor": 40, "original_max_position_embeddings": 4096}
        yarn |= {"beta_fast": 32, "beta_slow": 1, "mscale": 1.0, "mscale_all_dim": 1.0}
        fp8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
        return dict(
            zip(("n_group", "topk_group", "num_experts_per_tok"), self.routing(), strict=True),
            model_type="deepseek_v3", architectures=["DeepseekV3ForCausalLM"], torch_dtype="bfloat16",
            num_hidden_layers=self.layers, first_k_dense_replace=self.dense_layers, vocab_size=self.vocabulary,
            hidden_size=HIDDEN, intermediate_size=INNER, moe_intermediate_size=EXPERT_INNER, hidden_act="silu",
            num_attention_heads=HEADS, num_key_value_heads=HEADS, q_lora_rank=QUERY_RANK, kv_lora_rank=KEY_RANK,
            qk_nope_head_dim=PLAIN_DIM, qk_rope_head_dim=ROTARY_DIM, v_head_dim=VALUE_DIM, attention_bias=False,
            n_routed_experts=self.experts, n_shared_experts=1, norm_topk_prob=True, routed_scaling_factor=2.5,
            scoring_func="sigmoid", topk_method="noaux_tc", rms_norm_eps=1e-6, tie_word_embeddings=False,
            max_position_embeddings=163_840, rope_theta=10_000, rope_scaling=yarn, num_nextn_predict_layers=0,
            quantization_config=fp8,
        )  # fmt: skip

    def megatron_args(self) -> dict[str, Any]:
        routing = ("moe_router_num_groups", "moe_router_group_topk", "moe_router_topk")
        return dict(
            zip(routing, self.routing(), strict=True),
            num_layers=self.layers, moe_layer_freq=[int(at >= self.dense_layers) for at in range(self.layers)],
            vocab_size=self.vocabulary, padded_vocab_size=self.vocabulary, make_vocab_size_divisible_by=128,
            hidden_size=HIDDEN, ffn_hidden_size=INNER, moe_ffn_hidden_size=EXPERT_INNER, swiglu=True,
            num_attention_heads=HEADS, multi_latent_attention=True, q_lora_rank=QUERY_RANK, kv_lora_rank=KEY_RANK,
            qk_head_dim=PLAIN_DIM, qk_pos_emb_head_dim=ROTARY_DIM, v_head_dim=VALUE_DIM, qk_layernorm=True,
            num_experts=self.experts, moe_shared_expert_intermediate_size=EXPERT_INNER, moe_grouped_gemm=True,
            moe_router_score_function="sigmoid", moe_router_enable_expert_bias=True, moe_router_topk_scaling_factor=2.5,
            normalization="RMSNorm", layernorm_epsilon=1e-6, untie_embeddings_and_output_weights=True,
            position_embedding_type="rope", rope_type="rope", rotary_base=10_000, rotary_percent=1.0,
            max_position_embeddings=4096, add_bias_linear=False, bf16=True,
        )  # fmt: skip


def _mlp(key: str, name: str, inner: int) -> list[Parameter]:
    return [
        Parameter(f"{key}.linear_fc1.weight", (f"{name}.gate_proj.weight", f"{name}.up_proj.weight"), (inner, HIDDEN)),
        Parameter(f"{key}.linear_fc2.weight", (f"{name}.down_proj.weight",), (HIDDEN, inner)),
    ]


_ATTENTION = [
    Parameter("input_layernorm.weight", ("input_layernorm.weight",), (HIDDEN,)),
    *(
        Parameter(f"self_attention.linear_{key}", (f"self_attn.{name}.weight",), shape)
        for key, name, shape in (
            ("proj.weight", "o_proj", (HIDDEN, HEADS * VALUE_DIM)),
            ("q_down_proj.weight", "q_a_proj", (QUERY_RANK, HIDDEN)),
            ("q_up_proj.layer_norm_weight", "q_a_layernorm", (QUERY_RANK,)),
            ("q_up_proj.weight", "q_b_proj", (HEADS * (PLAIN_DIM + ROTARY_DIM), QUERY_RANK)),
            ("kv_down_proj.weight", "kv_a_proj_with_mqa", (KEY_RANK + ROTARY_DIM, HIDDEN)),
            ("kv_up_proj.layer_norm_weight", "kv_a_layernorm", (KEY_RANK,)),
            ("kv_up_proj.weight", "kv_b_proj", (HEADS * (PLAIN_DIM + VALUE_DIM), KEY_RANK)),
        )
    ),
]
_DENSE = [
    Parameter("mlp.linear_fc1.layer_norm_weight", ("post_attention_layernorm.weight",), (HIDDEN,)),
    *_mlp("mlp", "mlp", INNER),
]
