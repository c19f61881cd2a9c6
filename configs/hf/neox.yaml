# transformers' GPT-NeoX, as in GPT-NeoX-20B and Pythia. docs/export.md explains the keys.
format_version: 1
config: {model_type: gpt_neox, architectures: [GPTNeoXForCausalLM]}

tensors:
  gpt_neox.embed_in.weight: [vocab_size, hidden_size]
  gpt_neox.layers.{i}.input_layernorm.*: [hidden_size]
  gpt_neox.layers.{i}.attention.query_key_value.weight: [3 * hidden_size, hidden_size]
  gpt_neox.layers.{i}.attention.query_key_value.bias: {shape: [3 * hidden_size], when: attention_bias}
  gpt_neox.layers.{i}.attention.dense.weight: [hidden_size, hidden_size]
  gpt_neox.layers.{i}.attention.dense.bias: {shape: [hidden_size], when: attention_bias}
  gpt_neox.layers.{i}.post_attention_layernorm.*: [hidden_size]
  gpt_neox.layers.{i}.mlp.dense_h_to_4h.weight: [intermediate_size, hidden_size]
  gpt_neox.layers.{i}.mlp.dense_h_to_4h.bias: [intermediate_size]
  gpt_neox.layers.{i}.mlp.dense_4h_to_h.weight: [hidden_size, intermediate_size]
  gpt_neox.layers.{i}.mlp.dense_4h_to_h.bias: [hidden_size]
  gpt_neox.final_layer_norm.*: [hidden_size]
  embed_out.weight: [vocab_size, hidden_size]
embedding: gpt_neox.embed_in.weight
head: embed_out.weight
dropped:
  - gpt_neox.layers.{n}.attention.bias
  - gpt_neox.layers.{n}.attention.masked_bias
  - gpt_neox.layers.{n}.attention.rotary_emb.inv_freq

fields:
  hidden_size: {type: int, from: "shape('gpt_neox.embed_in.weight')[1]"}
  intermediate_size: {type: int, from: "shape('gpt_neox.layers.0.mlp.dense_4h_to_h.weight')[1]"}
  num_hidden_layers: {type: int, from: blocks}
  num_attention_heads: {type: int}
  attention_bias: {type: bool, from: "has('gpt_neox.layers.0.attention.query_key_value.bias')"}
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

sources:
  GPT-NeoX:
    blocks: ['{i}.', 'sequential.{i}.']
    tensors:
      gpt_neox.embed_in.weight:
        - tied_modules.embed.word_embeddings.weight
        - '{n}.word_embeddings.weight'
        - sequential.{n}.word_embeddings.weight
      gpt_neox.layers.{i}.input_layernorm.*: '{block}input_layernorm.*'
      # Both order its rows by head: a head's query, key and value, then the next head's.
      gpt_neox.layers.{i}.attention.query_key_value.*: '{block}attention.query_key_value.*'
      gpt_neox.layers.{i}.attention.dense.*: '{block}attention.dense.*'
      gpt_neox.layers.{i}.post_attention_layernorm.*: '{block}post_attention_layernorm.*'
      gpt_neox.layers.{i}.mlp.dense_h_to_4h.*: ['{block}mlp.dense_h_to_4h.*', '{block}mlp.linear1.*']
      gpt_neox.layers.{i}.mlp.dense_4h_to_h.*: ['{block}mlp.dense_4h_to_h.*', '{block}mlp.linear2.*']
      gpt_neox.final_layer_norm.*: ['{n}.norm.*', 'sequential.{n}.norm.*']
      embed_out.weight: ['{n}.final_linear.weight', 'sequential.{n}.final_linear.weight']
    dropped: ['{block}attention.rotary_emb.inv_freq']
    tied: not args.no_weight_tying
    fields:
      num_hidden_layers: args.num_layers
      hidden_size: args.hidden_size
      num_attention_heads: args.num_attention_heads
      # A run whose whole config names no activation ran GELU. The fused kernel computes its tanh form.
      hidden_act: >-
        (('gelu_fast' if args.bias_gelu_fusion | default(false) else 'gelu')
        if args.activation | default('gelu') == 'gelu'
        else {'relu': 'relu', 'silu': 'silu', 'swish': 'silu', 'mish': 'mish'}[args.activation])
        if args.activation is defined or has_configs
      max_position_embeddings: args.max_position_embeddings
      layer_norm_eps: args.layernorm_epsilon
      rotary_pct: args.rotary_pct
      rotary_emb_base: args.rotary_emb_base
      use_parallel_residual: args.gpt_j_residual
    hints:
      hidden_act: gelu, or gelu_fast with bias_gelu_fusion, unless the run's config sets activation
      layer_norm_eps: GPT-NeoX uses 1.0e-5 unless its config sets layernorm_epsilon
      rotary_pct: GPT-NeoX uses 1.0 unless its config sets rotary_pct
      rotary_emb_base: GPT-NeoX uses 10000 unless its config sets rotary_emb_base
      use_parallel_residual: false, unless the run's config sets gpt_j_residual
    require:
      - {that: args.pos_emb == 'rotary', else: it has no rotary positions}
      - {that: "'layernorm' in args.norm", else: its norm is not LayerNorm}
      - {that: "args.num_kv_heads in (0, num_attention_heads)", else: it has grouped queries}
      - {that: not (use_parallel_residual and args.gpt_j_tied), else: its attention and MLP share one norm}
      - {that: not args.use_mup, else: it scales attention and logits for muP}
      - that: args.sliding_window_width < 0 or args.sliding_window_width >= max_position_embeddings
        else: it attends within a sliding window
      - that: "args.attention_config | words | reject('in', ('global', 'flash', 'ring')) | list == []"
        else: it has sparse attention or other kinds of layer
      - that: shape('inv_freq')[0] == ((hidden_size // num_attention_heads * rotary_pct) | int + 1) // 2
        else: its stored rotary frequencies (inv_freq) are those of another rotary_pct or number of heads
