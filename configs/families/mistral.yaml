# transformers' Mistral. docs/families.md explains the keys.
extends: llama
name: mistral
blocks: [embedding, rotary, rms_norm, serial_residual, sliding_window, grouped_attention, gated_mlp, head]
namings: [megatron]
keeps_stored_head: false
yields_to: llama  # Without a window, the two compute the same.

config: {model_type: mistral, architectures: [MistralForCausalLM]}
fields:
  attention_bias: null
  mlp_bias: null
  sliding_window: {type: int or null, default: 4096}
implied: {attention_bias: false, mlp_bias: false, output_bias: false}
