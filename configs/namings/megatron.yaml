# How Megatron-Core stores a model in its torch_dist format. docs/families.md explains the keys.
format_version: 1
framework: Megatron-Core
layer: decoder.layers.{i}.
stacked: {layer: decoder.layers., written: args.moe_layer_freq | default(1) == 1}
carries_config: true
tied: not args.untie_embeddings_and_output_weights
fields:
  num_hidden_layers: args.num_layers
  hidden_size: args.hidden_size
  num_attention_heads: args.num_attention_heads
  max_position_embeddings: args.max_position_embeddings
  hidden_act: "'silu' if args.swiglu"
require:
  - {that: "args.swiglu or hidden_act | default('silu') != 'silu'", else: its activation is not SwiGLU}
  - {that: not args.glu_linear_offset, else: its activation adds an offset}
  - {that: not args.activation_func_clamp_value, else: its activation is clamped}
  - {that: not args.softmax_scale, else: it scales its attention scores by a number of its own}
  - {that: args.softmax_type == 'vanilla', else: its attention's softmax has an offset}
  - {that: not args.qk_l2_norm, else: it scales its queries and keys to unit length}
  - {that: not args.use_mup, else: "it multiplies its embeddings, attention scores and logits as muP does"}
args:
  num_layers: num_hidden_layers
  hidden_size: hidden_size
  ffn_hidden_size: intermediate_size
  num_attention_heads: num_attention_heads
  max_position_embeddings: max_position_embeddings
  swiglu: true
  untie_embeddings_and_output_weights: not config.tie_word_embeddings
  transformer_impl: "'local' if target.layer_spec == 'local'"
  hf_config: config_json
require_to_write:
  - {that: hidden_act == 'silu', else: its activation is not SiLU}

blocks:
  embedding:
    tensors:
      - stored: embedding.word_embeddings.weight
        parts: embedding
        steps: &padded [{pad: args.padded_vocab_size | default(vocab_size)}]
    args:
      vocab_size: vocab_size
      make_vocab_size_divisible_by: 128
      padded_vocab_size: vocab_size + -vocab_size % (128 * target.tp | default(1))

  # A job's script decides whether rope_scaling_factor and the interpolation factor reach the model, so `args` cannot
  # tell. A settings_file, such as Bridge's, holds the model's own values. MLA has rotary settings of its own, below.
  rotary:
    fields:
      rope_theta: args.rotary_base
      rope_scaling: >-
        {'rope_type': 'yarn',
         'factor': args.yarn_rotary_scaling_factor | default(args.rotary_scaling_factor) | float,
         'original_max_position_embeddings': args.yarn_original_max_position_embeddings | default(4096),
         'beta_fast': args.yarn_beta_fast | default(32) | float,
         'beta_slow': args.yarn_beta_slow | default(1) | float,
         'mscale': args.yarn_mscale | default(args.mscale) | default(1) | float,
         'mscale_all_dim': args.yarn_mscale_all_dim | default(args.mscale_all_dim) | default(0) | float,
         'truncate': args.yarn_correction_range_round_to_int | default(true)}
        if args.position_embedding_type | default('') == 'yarn' else
        {'rope_type': 'llama3',
         'factor': args.rope_scaling_factor | default(8) | float,
         'low_freq_factor': args.low_freq_factor | default(1) | float,
         'high_freq_factor': args.high_freq_factor | default(4) | float,
         'original_max_position_embeddings': args.old_context_len | default(8192)}
        if args.use_rope_scaling is true and (args.settings_file is defined or args.rope_scaling_factor | default(8) == 8)
        else {'rope_type': 'linear', 'factor': args.rotary_seq_len_interpolation_factor | float}
        if args.settings_file is defined
    require:
      - that: args.position_embedding_type in ('rope', 'yarn') or has('key_value_up.weight')
        else: it has no rotary positions
      - {that: args.rotary_percent == 1, else: it rotates only part of each head}
      - {that: not args.rotary_interleaved, else: it rotates neighbouring rows}
      - {that: not args.no_rope_freq, else: some of its layers have no rotary positions}
      - that: rope_scaling is defined or has('key_value_up.weight') or not (args.use_rope_scaling and args.rope_scaling_factor | default(8))
        else: >-
          it scales its rotary positions, and pretrain_gpt.py uses the factor 8 whatever it is given. Give the
          rope_scaling that the job used in --model-config
      - that: rope_scaling is defined or has('key_value_up.weight') or args.rotary_seq_len_interpolation_factor == 1
        else: >-
          its script may or may not have interpolated its positions. Give the rope_scaling that the job used in
          --model-config, or rotary_seq_len_interpolation_factor as 1
      - that: args.rotary_seq_len_interpolation_factor == 1 or not args.use_rope_scaling
        else: it scales its rotary positions in two ways at once
      - that: >-
          'mscale_all_dim' not in rope_scaling or has_whole_config
          or (rope_scaling.mscale != 0 if rope_scaling.mscale_all_dim else rope_scaling.mscale == 1)
        else: transformers ignores YaRN's mscale unless mscale_all_dim is set too, and Megatron does not
    args:
      position_embedding_type: >-
        'yarn' if 'yarn' in (rope_scaling | default({})).values() and not has('key_value_up.weight') else 'rope'
      rotary_base: rope_theta | int
      use_rope_scaling: "'llama3' in rope_scaling.values()"
      rope_scaling_factor: rope_scaling.factor if args.use_rope_scaling
      rotary_seq_len_interpolation_factor: rope_scaling.factor | int if 'linear' in rope_scaling.values()
      rotary_scaling_factor: rope_scaling.factor if 'yarn' in rope_scaling.values()
      mscale_all_dim: (rope_scaling.get('mscale_all_dim') or 0.0) if args.rotary_scaling_factor
      mscale: rope_scaling.mscale if args.mscale_all_dim else 1.0
      yarn_original_max_position_embeddings: >-
        rope_scaling.get('original_max_position_embeddings', max_position_embeddings)
        if args.position_embedding_type == 'yarn'
      yarn_beta_fast: (rope_scaling.get('beta_fast') or 32.0) if args.position_embedding_type == 'yarn'
      yarn_beta_slow: (rope_scaling.get('beta_slow') or 1.0) if args.position_embedding_type == 'yarn'
      yarn_correction_range_round_to_int: rope_scaling.get('truncate', true) if args.position_embedding_type == 'yarn'
    require_to_write:
      - {that: rope_theta % 1 == 0, else: "its rope_theta is no whole number, which Megatron's --rotary-base is"}
      - {that: config.partial_rotary_factor == 1, else: its config has a partial_rotary_factor}
      - that: rope_scaling.get('rope_type', rope_scaling.get('type')) in ('llama3', 'yarn', 'linear')
        else: "its rope_scaling is none of the kinds that Megatron has, which are llama3, yarn and linear"
      - that: >-
          not args.use_rope_scaling or
          (rope_scaling.low_freq_factor, rope_scaling.high_freq_factor, rope_scaling.original_max_position_embeddings)
          == (1, 4, 8192)
        else: >-
          its rope_scaling has another low_freq_factor, high_freq_factor or original_max_position_embeddings than 1, 4
          and 8192, which are fixed in Megatron
      - that: args.rope_scaling_factor == 8
        else: >-
          pretrain_gpt.py ignores --rope-scaling-factor and uses 8, which is wrong for this model. Have the job's script
          pass rope_scaling_factor to GPTModel
        warn: true
      - that: args.rotary_seq_len_interpolation_factor == rope_scaling.factor
        else: the factor of its linear rope_scaling is no whole number
      - that: args.rotary_seq_len_interpolation_factor == 1
        else: this model interpolates its positions. Check that the job's script passes seq_len_interpolation_factor to GPTModel
        warn: true
      - that: >-
          'yarn' not in rope_scaling.values() or
          (rope_scaling.get('factor') and not rope_scaling.get('attention_factor')
           and (rope_scaling.get('mscale') or not rope_scaling.get('mscale_all_dim'))) | default(false, true)
        else: "its rope_scaling has an attention_factor, lacks a factor, or has mscale_all_dim without mscale"

  # Transformer Engine keeps a norm inside the linear layer after it. The local spec uses those keys too, unless the
  # model has MLA.
  rms_norm:
    tensors:
      - stored: '{layer}self_attention.linear_qkv.layer_norm_weight'
        parts: attention_norm
        written: not has('key_value_up.weight')
      - {stored: '{layer}input_layernorm.weight', parts: attention_norm}
      - stored: '{layer}mlp.linear_fc1.layer_norm_weight'
        parts: mlp_norm
        written: >-
          not has('key_value_up.weight') if target.layer_spec | default('') == 'local'
          else i not in layers_with('router.weight')
      - {stored: '{layer}pre_mlp_layernorm.weight', parts: mlp_norm}
      - {stored: decoder.final_layernorm.weight, parts: final_norm}
    fields: {rms_norm_eps: args.layernorm_epsilon | default(args.norm_epsilon)}
    require:
      - {that: args.normalization == 'RMSNorm', else: its norm is not RMSNorm}
      - {that: not args.layernorm_zero_centered_gamma, else: its norms add 1 to their weights}
      - {that: not args.apply_layernorm_1p, else: its norms add 1 to their weights}
    args: {normalization: "'RMSNorm'", layernorm_epsilon: rms_norm_eps}

  serial_residual:
    require:
      - {that: not args.apply_residual_connection_post_layernorm, else: its residuals start after the norm}

  full_attention:
    require:
      - {that: not args.window_size, else: it attends within a sliding window}
  sliding_window:
    fields:
      sliding_window: "args.window_size[0] + 1 if args.window_size is defined else 0 if args.num_layers is defined"
    require: &window_in_every_layer
      - that: not args.window_size or args.window_attn_skip_freq | min == 1
        else: only some of its layers attend within a sliding window
    args: {window_size: "(sliding_window - 1, 0) if sliding_window"}
  optional_window:
    fields:
      use_sliding_window: &has_window (args.window_size is defined) if args.num_layers is defined
      sliding_window: &window args.window_size[0] + 1
      layer_types: &layer_types >-
        args.window_attn_skip_freq | default([1] * layers)
        | map('replace', '1', 'sliding_attention') | map('replace', '0', 'full_attention') | list if args.window_size
      # Releases of transformers that have no layer_types go by this.
      max_window_layers: (args.window_attn_skip_freq | default([]) + [1]).index(1) if args.window_size and not has_whole_config
    args:
      window_size: &window_size "(sliding_window | default(4096) - 1, 0) if use_sliding_window"
      window_attn_skip_freq: >-
        (layer_types | map('is_in', ['sliding_attention']) | map('int') | list if layer_types is defined
         else ([0] * max_window_layers | default(28) + [1] * layers)[:layers]) if use_sliding_window

  grouped_attention:
    tensors:
      # Each key/value head has its queries, its key and its value.
      - stored: '{layer}self_attention.linear_qkv.*'
        parts: [query, key, value]
        steps: [{split: 0, groups: num_key_value_heads}]
      - {stored: '{layer}self_attention.linear_proj.*', parts: attention_output}
    fields:
      head_dim: args.kv_channels
      num_key_value_heads: args.num_query_groups if args.group_query_attention | default(true)
    args:
      kv_channels: head_dim
      group_query_attention: true
      num_query_groups: num_key_value_heads
      add_qkv_bias: has('query.bias')
      add_bias_linear: has('attention_output.bias')
    require_to_write:
      - that: has('attention_output.bias') == has('down.bias')
        else: Megatron has one switch for the biases of the attention's output and of the MLP

  qk_norm:
    tensors:
      - {stored: '{layer}self_attention.q_layernorm.weight', parts: query_norm}
      - {stored: '{layer}self_attention.k_layernorm.weight', parts: key_norm}
    args: {qk_layernorm: true}

  latent_attention:
    tensors:
      - {stored: '{layer}self_attention.linear_q_proj.weight', parts: query}
      - {stored: '{layer}self_attention.linear_q_down_proj.weight', parts: query_down}
      - stored: '{layer}self_attention.linear_q_up_proj.layer_norm_weight'
        parts: query_latent_norm
        written: &fused_norms target.layer_spec | default('') != 'local'
      - {stored: '{layer}self_attention.q_layernorm.weight', parts: query_latent_norm}
      - {stored: '{layer}self_attention.linear_q_up_proj.weight', parts: query_up}
      - {stored: '{layer}self_attention.linear_kv_down_proj.weight', parts: key_value_down}
      - stored: '{layer}self_attention.linear_kv_up_proj.layer_norm_weight'
        parts: key_value_latent_norm
        written: *fused_norms
      - {stored: '{layer}self_attention.kv_layernorm.weight', parts: key_value_latent_norm}
      - {stored: '{layer}self_attention.linear_kv_up_proj.weight', parts: key_value_up}
      - {stored: '{layer}self_attention.linear_proj.weight', parts: attention_output}
    fields:
      rope_interleave: true
      rope_scaling: >-
        {'rope_type': 'yarn', 'type': 'yarn', 'factor': args.rotary_scaling_factor | float,
         'original_max_position_embeddings': args.original_max_position_embeddings | default(4096),
         'beta_fast': args.beta_fast | default(32) | float, 'beta_slow': args.beta_slow | default(1) | float,
         'mscale': args.mscale | float, 'mscale_all_dim': args.mscale_all_dim | float}
        if args.rope_type | default('yarn') == 'yarn' and args.rotary_scaling_factor != 1
    require:
      - that: rope_scaling is defined or args.rope_type | default('yarn') != 'yarn' or args.rotary_scaling_factor == 1
        else: it scales its rotary positions with YaRN. Give rope_scaling in --model-config
      - that: args.rope_type == 'yarn' or args.rotary_scaling_factor == 1 or not args.mscale_all_dim
        else: it scales its attention scores as YaRN does, but not its positions
    args:
      rope_type: "'yarn' if rope_scaling is defined else 'rope'"
      apply_rope_fusion: false if rope_scaling is undefined  # Megatron fuses MLA's rotation only with YaRN.
      original_max_position_embeddings: rope_scaling.get('original_max_position_embeddings', max_position_embeddings)
      beta_fast: rope_scaling.get('beta_fast') or 32.0
      beta_slow: rope_scaling.get('beta_slow') or 1.0
      multi_latent_attention: true
      qk_layernorm: true
      add_bias_linear: false
      q_lora_rank: q_lora_rank or none
      kv_lora_rank: kv_lora_rank
      qk_head_dim: qk_nope_head_dim
      qk_pos_emb_head_dim: qk_rope_head_dim
      v_head_dim: v_head_dim
    require_to_write:
      - {that: rope_interleave, else: its rotary rows are not in neighbouring pairs (rope_interleave is false)}
      - that: has('query_down.weight')
        else: >-
          this model has no q_lora_rank, and Megatron-Core 0.19 then puts a norm into linear_q_proj that the model
          lacks. The job needs a release or a layer spec without that norm
        warn: true
      - that: "'yarn' in rope_scaling.values() and rope_scaling.get('truncate', true)"
        else: "its rope_scaling is not YaRN with truncate, which is all that Megatron's MLA has"
      - that: (args.original_max_position_embeddings, args.beta_fast | default(32), args.beta_slow | default(1)) == (4096, 32, 1)
        else: >-
          this model's YaRN has another original_max_position_embeddings, beta_fast or beta_slow than 4096, 32 and 1, and
          Megatron has no flags for them. Have the job's script set those of rope_scaling in its MLATransformerConfig
        warn: true

  gated_mlp:
    tensors:
      - {stored: '{layer}mlp.linear_fc1.*', parts: [gate, up], steps: [{split: 0}]}
      - {stored: '{layer}mlp.linear_fc2.*', parts: down}
    fields: {intermediate_size: args.ffn_hidden_size}

  softmax_router:
    tensors:
      - {stored: '{layer}mlp.router.weight', parts: router}
    zeros:
      - {stored: '{layer}mlp.router.expert_bias', size: experts, written: false}
    fields: {num_experts_per_tok: args.moe_router_topk}
    require:
      - {that: args.moe_router_score_function == 'softmax', else: its router does not score by softmax}
      - {that: args.moe_router_topk_scaling_factor == 1, else: it scales the experts' weights}
      - {that: args.moe_router_num_groups == args.moe_router_group_topk, else: its router picks among groups of experts}
    args: {moe_router_topk: num_experts_per_tok, moe_router_score_function: "'softmax'"}

  sigmoid_router:
    tensors:
      - {stored: '{layer}mlp.router.weight', parts: router}
      - {stored: '{layer}mlp.router.expert_bias', parts: score_correction}
    fields:
      num_experts_per_tok: args.moe_router_topk
      n_group: (args.moe_router_num_groups if args.moe_router_group_topk is defined else 1) if args.moe_router_topk
      topk_group: args.moe_router_group_topk | default(1) if args.moe_router_topk is defined
      routed_scaling_factor: args.moe_router_topk_scaling_factor | default(1) if args.moe_router_topk is defined
    require:
      - {that: args.moe_router_score_function == 'sigmoid', else: its router does not score by sigmoid}
      - that: args.moe_router_topk // args.moe_router_group_topk == 2 or args.moe_router_group_topk == args.moe_router_num_groups
        else: "transformers ranks a group of experts by its best 2, and Megatron by its best topk / group_topk"
    args:
      moe_router_topk: num_experts_per_tok
      moe_router_score_function: "'sigmoid'"
      moe_router_enable_expert_bias: true
      moe_router_num_groups: n_group
      moe_router_group_topk: topk_group
      moe_router_topk_scaling_factor: routed_scaling_factor
    require_to_write:
      - that: norm_topk_prob == (num_experts_per_tok > 1)
        else: Megatron makes the chosen experts' weights sum to 1 exactly if it chooses several (norm_topk_prob)
      - that: num_experts_per_tok // topk_group == 2 or topk_group == n_group
        else: "transformers ranks a group of experts by its best 2, and Megatron by its best num_experts_per_tok / topk_group"

  normalized_top_k:
    require:
      - {that: not args.moe_router_pre_softmax, else: the chosen experts' weights do not sum to 1}
    args: {moe_router_pre_softmax: false}
  optional_top_k_norm:
    fields:
      norm_topk_prob: >-
        args.moe_router_topk > 1 if has('score_correction.weight') else not args.moe_router_pre_softmax
    args: {moe_router_pre_softmax: not norm_topk_prob}

  routed_experts:
    tensors:
      - stored: '{layer}mlp.experts.experts.linear_fc1.weight'
        parts: [expert_gate, expert_up]
        steps: [{unstack: expert}, {split: 0}]
      - {stored: '{layer}mlp.experts.experts.linear_fc2.weight', parts: expert_down, steps: [{unstack: expert}]}
    fields: {num_local_experts: args.num_experts}
    require:
      - {that: not args.moe_mlp_glu_interleave_size, else: its experts' gate and up rows alternate in blocks}
      - {that: not args.moe_shared_expert_glu_interleave_size, else: its shared expert's gate and up rows alternate in blocks}
      - {that: not args.moe_apply_probs_on_input, else: "it weights the experts' inputs, and not their outputs"}
      - {that: "'sinkhorn' not in args.moe_router_load_balancing_type", else: its router is Sinkhorn's}
      - that: not args.moe_expert_capacity_factor
        else: "the job dropped tokens at moe_expert_capacity_factor, and transformers drops none"
        warn: true
    args:
      num_experts: experts
      moe_ffn_hidden_size: expert_size
      moe_layer_freq: >-
        range(layers) | map('is_in', layers_with('router.weight')) | map('int') | list if has('down.weight') else 1

  shared_experts:
    tensors:
      - &shared_fc1
        stored: '{layer}mlp.shared_experts.linear_fc1.weight'
        parts: [shared_gate, shared_up]
        steps: [{split: 0}]
      - &shared_fc2 {stored: '{layer}mlp.shared_experts.linear_fc2.weight', parts: shared_down}
    args: {moe_shared_expert_intermediate_size: shared_size}
  gated_shared_expert:
    tensors:
      - *shared_fc1
      - *shared_fc2
      - {stored: '{layer}mlp.shared_experts.gate_weight', parts: shared_scale}
    args: {moe_shared_expert_intermediate_size: shared_size, moe_shared_expert_gate: true}

  multi_token_prediction:
    dropped: mtp.{any}
    reason: transformers' model has no multi-token-prediction layers, and gives the same logits without them

  head:
    tensors:
      - {stored: output_layer.weight, parts: head, steps: *padded}

families:
  # Without layer_types, its even layers below max_window_layers have the window.
  qwen2_moe:
    blocks:
      optional_window:
        fields: {use_sliding_window: *has_window, sliding_window: *window, layer_types: *layer_types}
        args:
          window_size: *window_size
          window_attn_skip_freq: >-
            (layer_types | map('is_in', ['sliding_attention']) | map('int') | list if layer_types is defined
             else (([1, 0] * layers)[:max_window_layers | default(28)] + [0] * layers)[:layers]) if use_sliding_window
  qwen3_moe:
    blocks:
      optional_window:
        fields: {use_sliding_window: *has_window, sliding_window: *window}
        require: *window_in_every_layer
        args: {window_size: *window_size}
