# transformers' Qwen2, which is also Qwen2.5. docs/families.md explains the keys.
extends: llama
name: qwen2
blocks: [embedding, rotary, rms_norm, serial_residual, optional_window, grouped_attention, gated_mlp, head]
namings: [megatron]
keeps_stored_head: false

config: {model_type: qwen2, architectures: [Qwen2ForCausalLM]}
fields:
  attention_bias: null
  mlp_bias: null
  use_sliding_window: {type: bool, default: false}
implied: {attention_bias: true, mlp_bias: false, output_bias: false}
optional: [rope_scaling, sliding_window, max_window_layers, layer_types]
