# transformers' Qwen2-MoE, as in Qwen1.5-MoE and Qwen2-57B-A14B. docs/families.md explains the keys.
extends: qwen2
name: qwen2_moe
blocks:
  [embedding, rotary, rms_norm, serial_residual, optional_window, grouped_attention, gated_mlp,
   softmax_router, optional_top_k_norm, routed_experts, gated_shared_expert, head]
only_in_layers:
  gated_mlp: i in mlp_only_layers or (i + 1) % decoder_sparse_step != 0
  softmax_router: &sparse i not in mlp_only_layers and (i + 1) % decoder_sparse_step == 0
  routed_experts: *sparse
  gated_shared_expert: *sparse

config: {model_type: qwen2_moe, architectures: [Qwen2MoeForCausalLM]}
fields:
  # A model without dense layers does not use this size.
  intermediate_size: {fallback: "shape('expert_down.weight')[1] if not has('down.weight')"}
  moe_intermediate_size: {type: int, from: "shape('expert_down.weight')[1]"}
  num_experts: {type: int, also: [num_local_experts], from: experts}
  num_experts_per_tok: {type: int}
  norm_topk_prob: {type: bool, default: false}
  decoder_sparse_step: {type: int, fallback: 1}
  mlp_only_layers: {type: numbers, fallback: "layers_with('down.weight')"}
  shared_expert_intermediate_size: {type: int, from: "shape('shared_down.weight')[1]"}
  qkv_bias: {type: bool, from: "has('query.0.bias')"}
implied:
  attention_bias: qkv_bias
  expert_size: moe_intermediate_size
  shared_size: shared_expert_intermediate_size
  router_bias: false
optional: [rope_scaling, sliding_window, max_window_layers, layer_types, router_aux_loss_coef]
