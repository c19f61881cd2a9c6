# transformers' GPT-NeoX, as in GPT-NeoX-20B and Pythia. docs/families.md explains the keys.
format_version: 1
name: neox
blocks: [embedding, partial_rotary, layer_norm, parallel_residual, attention, mlp, head]
namings: [gpt_neox]
keeps_stored_head: true

config: {model_type: gpt_neox, architectures: [GPTNeoXForCausalLM]}
fields:
  hidden_size: {type: int, from: "shape('embedding.weight')[1]"}
  intermediate_size: {type: int, from: "shape('down.0.weight')[1]"}
  num_hidden_layers: {type: int, from: layers}
  num_attention_heads: {type: int}
  attention_bias: {type: bool, from: "has('query.0.bias')"}
  hidden_act: {type: str, may_differ: true}
  max_position_embeddings: {type: int, may_differ: true}
  layer_norm_eps: {type: float, may_differ: true}
  # transformers 4 knows only these two names, and transformers 5 reads them too.
  rotary_pct: {type: float, also: [partial_rotary_factor], may_differ: true}
  rotary_emb_base: {type: float, also: [rope_theta], may_differ: true}
  use_parallel_residual: {type: bool}
optional: [rope_scaling]
require:
  - {that: hidden_size % num_attention_heads == 0, else: the heads do not divide the hidden size}
  - {that: rotary_pct <= 1, else: rotary_pct is above 1}
