# How GPT-NeoX stores a model, without a pipeline and with one. docs/families.md explains the keys.
format_version: 1
framework: GPT-NeoX
layer: ['sequential.{i}.', '{i}.']
pipeline: true
first_layer: 2
tied: not args.no_weight_tying
fields:
  num_hidden_layers: args.num_layers
  hidden_size: args.hidden_size
  num_attention_heads: args.num_attention_heads
  max_position_embeddings: args.max_position_embeddings
require:
  - {that: not args.use_mup, else: it scales attention and logits for muP}
  - that: args.sliding_window_width < 0 or args.sliding_window_width >= max_position_embeddings
    else: it attends within a sliding window
  - that: "args.attention_config | words | reject('in', ('global', 'flash', 'ring')) | list == []"
    else: it has sparse attention or other kinds of layer

blocks:
  embedding:
    tensors:
      - stored:
          - sequential.{n}.word_embeddings.weight
          - '{n}.word_embeddings.weight'
          - tied_modules.embed.word_embeddings.weight
        number: 0
        parts: embedding
        steps: &padded [{pad: args.padded_vocab_size | default(vocab_size)}]

  rotary:
    dropped: &frequencies ['{layer}attention.rotary_emb.inv_freq']
    fields: {rope_theta: args.rotary_emb_base}
    hints: {rope_theta: GPT-NeoX uses 10000 unless its config sets rotary_emb_base}
    require:
      - &is_rotary {that: args.pos_emb == 'rotary', else: it has no rotary positions}
      - {that: args.rotary_pct == 1, else: it rotates only part of each head}

  partial_rotary:
    dropped: *frequencies
    fields: {rotary_pct: args.rotary_pct, rope_theta: args.rotary_emb_base}
    hints:
      rotary_pct: GPT-NeoX uses 1.0 unless its config sets rotary_pct
      rope_theta: GPT-NeoX uses 10000 unless its config sets rotary_emb_base
    require:
      - *is_rotary
      - that: shape('inv_freq')[0] == ((hidden_size // num_attention_heads * rotary_pct) | int + 1) // 2
        else: its stored rotary frequencies (inv_freq) are those of another rotary_pct or number of heads

  rms_norm:
    tensors:
      - {stored: ['{layer}input_layernorm.scale', '{layer}input_layernorm.weight'], parts: attention_norm}
      - {stored: ['{layer}post_attention_layernorm.scale', '{layer}post_attention_layernorm.weight'], parts: mlp_norm}
      - stored: ['sequential.{n}.norm.scale', 'sequential.{n}.norm.weight', '{n}.norm.scale', '{n}.norm.weight']
        number: layers + 3
        parts: final_norm
    fields: {rms_norm_eps: args.rms_norm_epsilon}
    hints: {rms_norm_eps: GPT-NeoX uses 1.0e-8 unless its config sets rms_norm_epsilon}
    require:
      - {that: "'rmsnorm' in args.norm", else: its norm is not RMSNorm}

  layer_norm:
    tensors:
      - {stored: '{layer}input_layernorm.*', parts: attention_norm}
      - {stored: '{layer}post_attention_layernorm.*', parts: mlp_norm}
      - {stored: ['sequential.{n}.norm.*', '{n}.norm.*'], number: layers + 3, parts: final_norm}
    fields: {layer_norm_eps: args.layernorm_epsilon}
    hints: {layer_norm_eps: GPT-NeoX uses 1.0e-5 unless its config sets layernorm_epsilon}
    require:
      - {that: "'layernorm' in args.norm", else: its norm is not LayerNorm}

  full_attention: {}

  serial_residual:
    require:
      - {that: not args.gpt_j_residual, else: its attention and MLP run side by side}

  parallel_residual:
    fields: {use_parallel_residual: args.gpt_j_residual}
    hints: {use_parallel_residual: "false, unless the run's config sets gpt_j_residual"}
    require:
      - {that: not (use_parallel_residual and args.gpt_j_tied), else: its attention and MLP share one norm}

  attention:
    tensors:
      - stored: '{layer}attention.query_key_value.*'
        parts: [query, key, value]
        steps: [{split: 0, groups: num_attention_heads}]
      - &attention_output {stored: '{layer}attention.dense.*', parts: attention_output}
    require:
      - {that: "args.num_kv_heads in (0, num_attention_heads)", else: it has grouped queries}

  grouped_attention:
    tensors:
      # Rows go head by head if no head is shared. Otherwise all queries come first, then all keys, then all values.
      - stored: '{layer}attention.query_key_value.*'
        parts: [query, key, value]
        steps:
          - split: 0
            groups: >-
              num_attention_heads
              if num_key_value_heads == num_attention_heads or args.qkv_order | default('') == 'by_head' else 1
      - *attention_output
    fields: {num_key_value_heads: args.num_kv_heads}
    require:
      - {that: "args.qkv_order in ('by_head', 'by_kind')", else: qkv_order is neither by_head nor by_kind}
      - that: args.qkv_order != 'by_head' or tp == 1 or num_key_value_heads == num_attention_heads
        else: grouped queries in the order by_head can be read only at TP 1
      - that: args.qkv_order is defined or num_key_value_heads == num_attention_heads
        warn: true
        else: >-
          QKV's rows are taken as all queries, all keys, all values. Early GPT-NeoX code for grouped queries
          interleaved them, and a checkpoint does not say which it is. If gqa_project in the run's
          megatron/model/transformer.py reshapes before it splits, put `qkv_order: by_head` in --model-config

  mlp:
    tensors:
      - {stored: ['{layer}mlp.linear1.*', '{layer}mlp.dense_h_to_4h.*'], parts: up}
      - {stored: ['{layer}mlp.linear2.*', '{layer}mlp.dense_4h_to_h.*'], parts: down}
    fields:
      # A run whose whole config names no activation ran GELU. The fused kernel computes its tanh form.
      hidden_act: >-
        (('gelu_fast' if args.bias_gelu_fusion | default(false) else 'gelu')
        if args.activation | default('gelu') == 'gelu'
        else {'relu': 'relu', 'silu': 'silu', 'swish': 'silu', 'mish': 'mish'}[args.activation])
        if args.activation is defined or has_configs
    hints:
      hidden_act: gelu, or gelu_fast with bias_gelu_fusion, unless the run's config sets activation

  gated_mlp:
    tensors:
      - {stored: '{layer}mlp.linear1.*', parts: [up, gate], steps: [{split: 0}]}
      - {stored: ['{layer}mlp.linear2.*', '{layer}mlp.w2.*'], parts: down}
      # Older releases keep the two apart.
      - {stored: '{layer}mlp.w1.*', parts: gate}
      - {stored: '{layer}mlp.w3.*', parts: up}
    fields:
      hidden_act: >-
        {'swiglu': 'silu', 'silu': 'silu', 'swish': 'silu', 'geglu': 'gelu', 'gelu': 'gelu', 'reglu': 'relu',
        'relu': 'relu', 'glu': 'sigmoid', 'bilinear': 'linear'}[args.activation]

  head:
    tensors:
      - stored: ['sequential.{n}.final_linear.weight', '{n}.final_linear.weight']
        number: layers + 4
        parts: head
        steps: *padded
