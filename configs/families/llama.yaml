# transformers' Llama. docs/families.md explains the keys.
format_version: 1
name: llama
blocks: [embedding, rotary, rms_norm, serial_residual, full_attention, grouped_attention, gated_mlp, head]
namings: [megatron_deepspeed, megatron, torchtitan, gpt_neox]
keeps_stored_head: true

config: {model_type: llama, architectures: [LlamaForCausalLM]}
fields:
  hidden_size: {type: int, from: "shape('embedding.weight')[1]"}
  intermediate_size: {type: int, from: "shape('down.weight')[1]"}
  num_hidden_layers: {type: int, from: layers}
  num_attention_heads: {type: int}
  head_dim: {type: int, from: "shape('attention_output.0.weight')[1] / num_attention_heads"}
  num_key_value_heads:
    type: int
    from: >-
      (shape('key.0.weight')[0] / head_dim - num_attention_heads) / 2 if fused('key.0.weight')
      else shape('key.0.weight')[0] / head_dim
  attention_bias: {type: bool, from: "has('query.0.bias')"}
  mlp_bias: {type: bool, from: "has('down.0.bias')"}
  hidden_act: {type: str, may_differ: true, default: "'silu'"}
  max_position_embeddings: {type: int, may_differ: true}
  rms_norm_eps: {type: float, may_differ: true}
  rope_theta: {type: float, may_differ: true, default: 10000}
implied: {output_bias: attention_bias}
optional: [rope_scaling]
require:
  - {that: num_attention_heads % num_key_value_heads == 0, else: the key/value heads do not divide the query heads}
