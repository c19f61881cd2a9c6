# transformers' Mixtral. docs/families.md explains the keys.
extends: mistral
name: mixtral
blocks:
  [embedding, rotary, rms_norm, serial_residual, sliding_window, grouped_attention,
   softmax_router, normalized_top_k, routed_experts, head]
yields_to: []

config: {model_type: mixtral, architectures: [MixtralForCausalLM]}
fields:
  intermediate_size: {from: "shape('expert_down.weight')[1]"}
  rope_theta: {default: 1000000}
  sliding_window: {default: 0}
  num_local_experts: {type: int, also: [num_experts], from: experts}
  num_experts_per_tok: {type: int}
implied: {expert_size: intermediate_size, router_bias: false}
optional: [rope_scaling, router_aux_loss_coef, router_jitter_noise]
