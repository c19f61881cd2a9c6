# transformers' BLOOM. docs/families.md explains the keys.
format_version: 1
name: bloom
blocks: [embedding, embedding_norm, alibi, layer_norm, post_norm_residual, attention, mlp, head]
namings: [bigscience]
keeps_stored_head: true

config: {model_type: bloom, architectures: [BloomForCausalLM]}
fields:
  hidden_size: {type: int, also: [n_embed], from: "shape('embedding.weight')[1]"}
  n_layer: {type: int, also: [num_hidden_layers], from: layers}
  n_head: {type: int, also: [num_attention_heads]}
  layer_norm_epsilon: {type: float, may_differ: true}
  apply_residual_connection_post_layernorm: {type: bool}
implied: {num_attention_heads: n_head, intermediate_size: 4 * hidden_size, attention_bias: true}
require:
  - {that: hidden_size % n_head == 0, else: the heads do not divide the hidden size}
