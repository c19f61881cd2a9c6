# How Megatron-DeepSpeed stores a model, without a pipeline and with one. docs/families.md explains the keys.
format_version: 1
framework: Megatron-DeepSpeed
layer: ['language_model.encoder.layers.{i}.', '{i}.']
pipeline: true
tied: not args.untie_embeddings_and_output_weights
fields:
  num_hidden_layers: args.num_layers
  hidden_size: args.hidden_size
  num_attention_heads: args.num_attention_heads

blocks:
  embedding:
    tensors:
      - stored:
          - language_model.embedding.word_embeddings.weight
          - tied_modules.embed.word_embeddings.weight
          - '{n}.word_embeddings.weight'
        parts: embedding
        steps: &padded [{pad: args.padded_vocab_size | default(vocab_size)}]

  rotary:
    dropped: [language_model.rotary_pos_emb.inv_freq, '{layer}self_attention.rotary_emb.inv_freq']
    fields: {max_position_embeddings: args.max_position_embeddings, rope_theta: args.rope_theta}
    hints: {rope_theta: releases without --rope-theta use 10000}
    require:
      - {that: args.use_rotary_position_embeddings, else: it has no rotary positions}
      - {that: "args.position_embedding_type in (1, 'rotary', 'rope')", else: it has no rotary positions}
      - {that: args.rotary_percent == 1, else: it rotates only part of each head}
      - {that: not args.rotary_interleaved, else: it rotates neighbouring rows}
      - that: args.rotary_seq_len_interpolation_factor == 1 or 'rope_scaling' in given
        else: it scales its rotary positions. Give rope_scaling in --model-config

  rms_norm:
    tensors:
      - {stored: '{layer}input_layernorm.weight', parts: attention_norm}
      - {stored: '{layer}post_attention_layernorm.weight', parts: mlp_norm}
      - {stored: [language_model.encoder.final_layernorm.weight, '{n}.weight'], parts: final_norm}
    fields: {rms_norm_eps: args.layernorm_epsilon}
    require:
      - {that: "args.normalization | lower == 'rmsnorm'", else: its norm is not RMSNorm}

  full_attention: {}

  serial_residual:
    require:
      - {that: not args.apply_residual_connection_post_layernorm, else: its residuals start after the norm}

  grouped_attention:
    tensors:
      # Each key/value head has its queries, its key and its value.
      - stored: '{layer}self_attention.query_key_value.*'
        parts: [query, key, value]
        steps:
          - split: 0
            groups: 1 if args.qkv_order | default('') == 'by_kind' else num_key_value_heads
      - {stored: '{layer}self_attention.dense.*', parts: attention_output}
    fields: {head_dim: args.kv_channels, num_key_value_heads: args.num_key_value_heads}
    require:
      - {that: "args.qkv_order in ('by_head', 'by_kind')", else: qkv_order is neither by_head nor by_kind}
      - that: >-
          args.qkv_order is defined or num_key_value_heads != num_attention_heads
          or (args.ds_sequence_parallel_fpdt is undefined and args.ds_sequence_parallel_size | default(1) == 1)
        else: >-
          releases with these settings disagree about the order of QKV's rows. Look at ParallelAttention.forward in
          the run's megatron/model/transformer.py. If it calls split_tensor, put `qkv_order: by_head` in
          --model-config; if it cuts the projection in three slices, `qkv_order: by_kind`

  gated_mlp:
    tensors:
      # BigScience's fork has the gate in the second half.
      - stored: '{layer}mlp.dense_h_to_4h.*'
        when: args.glu_activation is defined
        parts: [up, gate]
        steps: [{split: 0}]
      - {stored: '{layer}mlp.dense_h_to_4h.*', parts: [gate, up], steps: [{split: 0}]}
      - {stored: '{layer}mlp.dense_4h_to_h.*', parts: down}
    fields:
      hidden_act: >-
        {'swiglu': 'silu', 'geglu': 'gelu', 'reglu': 'relu'}[args.glu_activation] if args.glu_activation is defined
        else 'silu' if args.swiglu

  head:
    tensors:
      - {stored: [language_model.output_layer.weight, '{n}.lm_head.weight'], parts: head, steps: *padded}
