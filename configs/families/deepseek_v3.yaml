# transformers' DeepSeek-V3. docs/families.md explains the keys.
format_version: 1
name: deepseek_v3
blocks:
  [embedding, rotary, rms_norm, serial_residual, full_attention, latent_attention, gated_mlp,
   sigmoid_router, optional_top_k_norm, routed_experts, shared_experts, multi_token_prediction, head]
only_in_layers:
  gated_mlp: i < first_k_dense_replace
  sigmoid_router: &sparse i >= first_k_dense_replace
  routed_experts: *sparse
  shared_experts: *sparse
namings: [megatron, torchtitan]

config: {model_type: deepseek_v3, architectures: [DeepseekV3ForCausalLM], num_nextn_predict_layers: 0}
fields:
  hidden_size: {type: int, from: "shape('embedding.weight')[1]"}
  intermediate_size:
    type: int
    from: shape('down.weight')[1]
    fallback: shape('expert_down.weight')[1]  # A model without dense layers does not use this size.
  num_hidden_layers: {type: int, from: layers}
  num_attention_heads: {type: int}
  num_key_value_heads: {type: int, from: num_attention_heads}
  q_lora_rank: {type: int or null, from: "shape('query_down.weight')[0] if has('query_down.weight') else 0"}
  kv_lora_rank: {type: int, from: "shape('key_value_latent_norm.weight')[0]"}
  qk_rope_head_dim: {type: int, from: "shape('key_value_down.weight')[0] - kv_lora_rank"}
  v_head_dim: {type: int, from: "shape('attention_output.weight')[1] / num_attention_heads"}
  qk_nope_head_dim: {type: int, from: "shape('key_value_up.weight')[0] / num_attention_heads - v_head_dim"}
  attention_bias: {type: bool, from: "has('attention_output.bias')"}
  rope_interleave: {type: bool, default: true}
  first_k_dense_replace: {type: count, fallback: "layers_with('down.weight') | length"}
  moe_intermediate_size: {type: int, from: "shape('expert_down.weight')[1]"}
  n_routed_experts: {type: int, also: [num_local_experts], from: experts or none}
  n_shared_experts: {type: int, from: "shape('shared_down.weight')[1] / moe_intermediate_size"}
  num_experts_per_tok: {type: int}
  n_group: {type: int}
  topk_group: {type: int}
  norm_topk_prob: {type: bool, default: true}
  routed_scaling_factor: {type: float}
  hidden_act: {type: str, may_differ: true, default: "'silu'"}
  max_position_embeddings: {type: int, may_differ: true}
  rms_norm_eps: {type: float, may_differ: true}
  rope_theta: {type: float, may_differ: true, default: 10000}
implied:
  query_size: num_attention_heads * (qk_nope_head_dim + qk_rope_head_dim)
  expert_size: moe_intermediate_size
  shared_size: n_shared_experts * moe_intermediate_size
  mlp_bias: false
optional: [rope_scaling]
