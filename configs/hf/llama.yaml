# transformers' Llama: RMSNorm, rotary positions over the whole head, a gated MLP. docs/export.md explains the keys.
format_version: 1
config: {model_type: llama, architectures: [LlamaForCausalLM]}

tensors:
  model.embed_tokens.weight: [vocab_size, hidden_size]
  model.layers.{i}.input_layernorm.weight: [hidden_size]
  model.layers.{i}.self_attn.q_proj.weight: [num_attention_heads * head_dim, hidden_size]
  model.layers.{i}.self_attn.k_proj.weight: [num_key_value_heads * head_dim, hidden_size]
  model.layers.{i}.self_attn.v_proj.weight: [num_key_value_heads * head_dim, hidden_size]
  model.layers.{i}.self_attn.o_proj.weight: [hidden_size, num_attention_heads * head_dim]
  model.layers.{i}.self_attn.q_proj.bias: {shape: [num_attention_heads * head_dim], when: attention_bias}
  model.layers.{i}.self_attn.k_proj.bias: {shape: [num_key_value_heads * head_dim], when: attention_bias}
  model.layers.{i}.self_attn.v_proj.bias: {shape: [num_key_value_heads * head_dim], when: attention_bias}
  model.layers.{i}.self_attn.o_proj.bias: {shape: [hidden_size], when: attention_bias}
  model.layers.{i}.post_attention_layernorm.weight: [hidden_size]
  model.layers.{i}.mlp.gate_proj.weight: [intermediate_size, hidden_size]
  model.layers.{i}.mlp.up_proj.weight: [intermediate_size, hidden_size]
  model.layers.{i}.mlp.down_proj.weight: [hidden_size, intermediate_size]
  model.layers.{i}.mlp.gate_proj.bias: {shape: [intermediate_size], when: mlp_bias}
  model.layers.{i}.mlp.up_proj.bias: {shape: [intermediate_size], when: mlp_bias}
  model.layers.{i}.mlp.down_proj.bias: {shape: [hidden_size], when: mlp_bias}
  model.norm.weight: [hidden_size]
  lm_head.weight: [vocab_size, hidden_size]
embedding: model.embed_tokens.weight
head: lm_head.weight
dropped: ['model.layers.{n}.self_attn.rotary_emb.inv_freq', model.rotary_emb.inv_freq]

fields:
  hidden_size: {type: int, from: "shape('model.embed_tokens.weight')[1]"}
  intermediate_size: {type: int, from: "shape('model.layers.0.mlp.down_proj.weight')[1]"}
  num_hidden_layers: {type: int, from: blocks}
  num_attention_heads: {type: int}
  head_dim: {type: int, from: "shape('model.layers.0.self_attn.o_proj.weight')[1] / num_attention_heads"}
  num_key_value_heads:
    type: int
    from: >-
      (shape('model.layers.0.self_attn.k_proj.weight')[0] / head_dim - num_attention_heads) / 2
      if fused('model.layers.0.self_attn.k_proj.weight')
      else shape('model.layers.0.self_attn.k_proj.weight')[0] / head_dim
  attention_bias: {type: bool, from: "has('model.layers.0.self_attn.q_proj.bias')"}
  mlp_bias: {type: bool, from: "has('model.layers.0.mlp.down_proj.bias')"}
  hidden_act: {type: str, may_differ: true}
  max_position_embeddings: {type: int, may_differ: true}
  rms_norm_eps: {type: float, may_differ: true}
  rope_theta: {type: float, may_differ: true}
optional: [rope_scaling]
require:
  - {that: num_attention_heads % num_key_value_heads == 0, else: the key/value heads do not divide the query heads}

sources:
  Megatron-DeepSpeed:
    blocks: ['{i}.', 'language_model.encoder.layers.{i}.']
    tensors:
      model.embed_tokens.weight:
        - tied_modules.embed.word_embeddings.weight
        - '{n}.word_embeddings.weight'
        - language_model.embedding.word_embeddings.weight
      model.layers.{i}.input_layernorm.weight: '{block}input_layernorm.weight'
      model.layers.{i}.self_attn.o_proj.*: '{block}self_attention.dense.*'
      model.layers.{i}.post_attention_layernorm.weight: '{block}post_attention_layernorm.weight'
      model.layers.{i}.mlp.down_proj.*: '{block}mlp.dense_4h_to_h.*'
      model.norm.weight: ['{n}.weight', language_model.encoder.final_layernorm.weight]
      lm_head.weight: ['{n}.lm_head.weight', language_model.output_layer.weight]
    fused:
      # Each key/value head has its queries, its key and its value. Rotary halves are as in transformers.
      - from: '{block}self_attention.query_key_value.*'
        groups: 1 if args.qkv_order | default('') == 'by_kind' else num_key_value_heads
        parts: &qkv
          - model.layers.{i}.self_attn.q_proj.*
          - model.layers.{i}.self_attn.k_proj.*
          - model.layers.{i}.self_attn.v_proj.*
      # BigScience's fork has the gate in the second half.
      - from: '{block}mlp.dense_h_to_4h.*'
        when: args.glu_activation is defined
        parts: &up_then_gate ['model.layers.{i}.mlp.up_proj.*', 'model.layers.{i}.mlp.gate_proj.*']
      - from: '{block}mlp.dense_h_to_4h.*'
        parts: ['model.layers.{i}.mlp.gate_proj.*', 'model.layers.{i}.mlp.up_proj.*']
    dropped: [language_model.rotary_pos_emb.inv_freq, '{block}self_attention.rotary_emb.inv_freq']
    tied: not args.untie_embeddings_and_output_weights
    fields:
      num_hidden_layers: args.num_layers
      hidden_size: args.hidden_size
      num_attention_heads: args.num_attention_heads
      head_dim: args.kv_channels
      num_key_value_heads: args.num_key_value_heads
      hidden_act: >-
        {'swiglu': 'silu', 'geglu': 'gelu', 'reglu': 'relu'}[args.glu_activation] if args.glu_activation is defined
        else 'silu' if args.swiglu
      max_position_embeddings: args.max_position_embeddings
      rms_norm_eps: args.layernorm_epsilon
      rope_theta: args.rope_theta
    hints:
      rope_theta: releases without --rope-theta use 10000
    require:
      - {that: args.use_rotary_position_embeddings, else: it has no rotary positions}
      - {that: "args.position_embedding_type in (1, 'rotary', 'rope')", else: it has no rotary positions}
      - {that: args.rotary_percent == 1, else: "it rotates only part of each head"}
      - {that: "args.normalization | lower == 'rmsnorm'", else: its norm is not RMSNorm}
      - {that: not args.apply_residual_connection_post_layernorm, else: its residuals start after the norm}
      - {that: not args.rotary_interleaved, else: it rotates neighbouring rows}
      - that: args.rotary_seq_len_interpolation_factor == 1 or 'rope_scaling' in given
        else: it scales its rotary positions. Give rope_scaling in --model-config
      - {that: "args.qkv_order in ('by_head', 'by_kind')", else: qkv_order is neither by_head nor by_kind}
      - that: >-
          args.qkv_order is defined or num_key_value_heads != num_attention_heads
          or (args.ds_sequence_parallel_fpdt is undefined and args.ds_sequence_parallel_size | default(1) == 1)
        else: >-
          releases with these settings disagree about the order of QKV's rows. Look at ParallelAttention.forward in
          the run's megatron/model/transformer.py. If it calls split_tensor, put `qkv_order: by_head` in
          --model-config; if it cuts the projection in three slices, `qkv_order: by_kind`

  GPT-NeoX:
    blocks: ['{i}.', 'sequential.{i}.']
    tensors:
      model.embed_tokens.weight:
        - tied_modules.embed.word_embeddings.weight
        - '{n}.word_embeddings.weight'
        - sequential.{n}.word_embeddings.weight
      model.layers.{i}.input_layernorm.weight: ['{block}input_layernorm.scale', '{block}input_layernorm.weight']
      model.layers.{i}.self_attn.o_proj.*: '{block}attention.dense.*'
      model.layers.{i}.post_attention_layernorm.weight:
        - '{block}post_attention_layernorm.scale'
        - '{block}post_attention_layernorm.weight'
      model.layers.{i}.mlp.gate_proj.*: '{block}mlp.w1.*'
      model.layers.{i}.mlp.up_proj.*: '{block}mlp.w3.*'
      model.layers.{i}.mlp.down_proj.*: ['{block}mlp.w2.*', '{block}mlp.linear2.*']
      model.norm.weight: ['{n}.norm.scale', '{n}.norm.weight', 'sequential.{n}.norm.scale', 'sequential.{n}.norm.weight']
      lm_head.weight: ['{n}.final_linear.weight', 'sequential.{n}.final_linear.weight']
    fused:
      # By head without grouped queries. With them, all queries, then all keys, then all values.
      - from: '{block}attention.query_key_value.*'
        groups: >-
          num_attention_heads
          if num_key_value_heads == num_attention_heads or args.qkv_order | default('') == 'by_head' else 1
        parts: *qkv
      - {from: '{block}mlp.linear1.*', parts: *up_then_gate}
    dropped: ['{block}attention.rotary_emb.inv_freq']
    tied: not args.no_weight_tying
    fields:
      num_hidden_layers: args.num_layers
      hidden_size: args.hidden_size
      num_attention_heads: args.num_attention_heads
      num_key_value_heads: args.num_kv_heads
      hidden_act: >-
        {'swiglu': 'silu', 'silu': 'silu', 'swish': 'silu', 'geglu': 'gelu', 'gelu': 'gelu', 'reglu': 'relu',
        'relu': 'relu', 'glu': 'sigmoid', 'bilinear': 'linear'}[args.activation]
      max_position_embeddings: args.max_position_embeddings
      rms_norm_eps: args.rms_norm_epsilon
      rope_theta: args.rotary_emb_base
    hints:
      rms_norm_eps: GPT-NeoX uses 1.0e-8 unless its config sets rms_norm_epsilon
      rope_theta: GPT-NeoX uses 10000 unless its config sets rotary_emb_base
    require:
      - {that: args.pos_emb == 'rotary', else: it has no rotary positions}
      - {that: args.rotary_pct == 1, else: "it rotates only part of each head"}
      - {that: "'rmsnorm' in args.norm", else: its norm is not RMSNorm}
      - {that: not args.gpt_j_residual, else: its attention and MLP run side by side}
      - {that: not args.use_mup, else: it scales attention and logits for muP}
      - that: args.sliding_window_width < 0 or args.sliding_window_width >= max_position_embeddings
        else: it attends within a sliding window
      - that: "args.attention_config | words | reject('in', ('global', 'flash', 'ring')) | list == []"
        else: it has sparse attention or other kinds of layer
      - {that: "args.qkv_order in ('by_head', 'by_kind')", else: qkv_order is neither by_head nor by_kind}
      - that: args.qkv_order != 'by_head' or tp == 1 or num_key_value_heads == num_attention_heads
        else: grouped queries in the order by_head can be read only at TP 1
      - that: args.qkv_order is defined or num_key_value_heads == num_attention_heads
        warn: true
        else: >-
          QKV's rows are taken as all queries, all keys, all values. Early GPT-NeoX code for grouped queries
          interleaved them, and a checkpoint does not say which it is. If gqa_project in the run's
          megatron/model/transformer.py reshapes before it splits, put `qkv_order: by_head` in --model-config
