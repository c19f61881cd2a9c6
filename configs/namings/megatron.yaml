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
args:
  num_layers: num_hidden_layers
  hidden_size: hidden_size
  ffn_hidden_size: intermediate_size
  num_attention_heads: num_attention_heads
  max_position_embeddings: max_position_embeddings
  swiglu: true
  untie_embeddings_and_output_weights: not config.tie_word_embeddings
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

  rotary:
    fields: {rope_theta: args.rotary_base}
    require:
      - {that: args.position_embedding_type == 'rope', else: it has no rotary positions}
      - {that: args.rotary_percent == 1, else: it rotates only part of each head}
      - {that: not args.rotary_interleaved, else: it rotates neighbouring rows}
      - that: not args.use_rope_scaling or rope_scaling is defined
        else: it scales its rotary positions. Give rope_scaling in --model-config
    args: {position_embedding_type: "'rope'", rotary_base: rope_theta}
    require_to_write:
      - {that: rope_scaling is undefined, else: it scales its rotary positions}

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
    require: &no_window
      - {that: not args.window_size, else: it attends within a sliding window}
  sliding_window:
    fields:
      sliding_window: "args.window_size[0] + 1 if args.window_size is defined else 0 if args.num_layers is defined"
    args: {window_size: "(sliding_window - 1, 0) if sliding_window"}
  optional_window:
    fields: {use_sliding_window: false if args.num_layers is defined}
    require: *no_window
    require_to_write:
      - {that: not use_sliding_window, else: some of its layers attend within a sliding window}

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
    fields: {rope_interleave: true}
    require:
      - that: args.rope_type != 'yarn' or args.rotary_scaling_factor == 1 or rope_scaling is defined
        else: it scales its rotary positions with YaRN. Give rope_scaling in --model-config
    args:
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
      - {that: args.moe_router_num_groups == 1, else: its router picks among groups of experts}
    args: {moe_router_topk: num_experts_per_tok, moe_router_score_function: "'softmax'"}

  sigmoid_router:
    tensors:
      - {stored: '{layer}mlp.router.weight', parts: router}
      - {stored: '{layer}mlp.router.expert_bias', parts: score_correction}
    fields:
      num_experts_per_tok: args.moe_router_topk
      n_group: args.moe_router_num_groups | default(1) if args.moe_router_topk is defined
      topk_group: args.moe_router_group_topk | default(1) if args.moe_router_topk is defined
      routed_scaling_factor: args.moe_router_topk_scaling_factor | default(1) if args.moe_router_topk is defined
    require:
      - {that: args.moe_router_score_function == 'sigmoid', else: its router does not score by sigmoid}
    args:
      moe_router_topk: num_experts_per_tok
      moe_router_score_function: "'sigmoid'"
      moe_router_enable_expert_bias: true
      moe_router_num_groups: n_group
      moe_router_group_topk: topk_group
      moe_router_topk_scaling_factor: routed_scaling_factor
    require_to_write:
      - that: norm_topk_prob == (num_experts_per_tok > 1)
        else: Megatron makes the chosen experts' weights sum to 1 exactly if it chooses several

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
