# transformers' gpt-oss, without MXFP4. docs/families.md explains the keys.
extends: llama
name: gpt_oss
blocks:
  [embedding, rotary, rms_norm, serial_residual, alternating_window, grouped_attention, attention_sinks,
   softmax_router, normalized_top_k, clamped_experts, head]
namings: [torchtitan]
keeps_stored_head: false

config: {model_type: gpt_oss, architectures: [GptOssForCausalLM]}
fields:
  intermediate_size: {from: "shape('expert_down.weight')[1]"}
  mlp_bias: null
  rope_theta: {default: 150000}
  sliding_window: {type: int}
  num_local_experts: {type: int, also: [num_experts], from: experts}
  num_experts_per_tok: {type: int}
implied: {expert_size: intermediate_size, router_bias: true}
optional: [rope_scaling, layer_types, swiglu_limit, swiglu_alpha, router_aux_loss_coef]
require:
  - {that: num_attention_heads % num_key_value_heads == 0, else: the key/value heads do not divide the query heads}
  - that: rope_scaling is defined or rope_theta is undefined
    else: no rope_scaling is given, and transformers would assume YaRN with a factor of 32
