# transformers' Qwen3. docs/families.md explains the keys.
extends: llama
name: qwen3
blocks: [embedding, rotary, rms_norm, serial_residual, optional_window, grouped_attention, qk_norm, gated_mlp, head]
namings: [megatron, torchtitan]
keeps_stored_head: false

config: {model_type: qwen3, architectures: [Qwen3ForCausalLM]}
fields:
  mlp_bias: null
  use_sliding_window: {type: bool, default: false}
implied: {mlp_bias: false}
optional: [rope_scaling, sliding_window, max_window_layers, layer_types]
