# transformers' Qwen3-MoE. docs/families.md explains the keys.
extends: qwen3
name: qwen3_moe
blocks:
  [embedding, rotary, rms_norm, serial_residual, optional_window, grouped_attention, qk_norm, gated_mlp,
   softmax_router, optional_top_k_norm, routed_experts, head]
only_in_layers:
  gated_mlp: i in mlp_only_layers or (i + 1) % decoder_sparse_step != 0
  softmax_router: &sparse i not in mlp_only_layers and (i + 1) % decoder_sparse_step == 0
  routed_experts: *sparse

config: {model_type: qwen3_moe, architectures: [Qwen3MoeForCausalLM]}
fields:
  # A model without dense layers does not use this size.
  intermediate_size: {fallback: "shape('expert_down.weight')[1] if not has('down.weight')"}
  moe_intermediate_size: {type: int, from: "shape('expert_down.weight')[1]"}
  num_experts: {type: int, also: [num_local_experts], from: experts}
  num_experts_per_tok: {type: int}
  norm_topk_prob: {type: bool, default: false}
  decoder_sparse_step: {type: int, fallback: 1}
  mlp_only_layers: {type: numbers, fallback: "layers_with('down.weight')"}
implied: {expert_size: moe_intermediate_size, router_bias: false}
optional: [rope_scaling, sliding_window, router_aux_loss_coef]
