# How torchtitan stores a model. Each rule has the name of 0.3 first, and then that of 0.2.
# docs/families.md explains the keys.
format_version: 1
framework: torchtitan
layer: layers.{i}.
spelling: 1 if (target.version | default('') | string)[:3] == '0.2' else 0
lists_tied_head: true
carries_config: true
fields: {hidden_act: "'silu'"}

blocks:
  embedding:
    tensors:
      - {stored: tok_embeddings.weight, parts: embedding, steps: &padded [{pad: vocab_size}]}

  rotary:
    dropped: [freqs_cis, rope_cache]
    require:
      - that: has_whole_config or rope_scaling is defined or rope_theta is undefined
        warn: true
        else: no rope_scaling is given, although torchtitan scales the rotary positions of most of its models

  rms_norm:
    tensors:
      - {stored: '{layer}attention_norm.weight', parts: attention_norm}
      - {stored: '{layer}ffn_norm.weight', parts: mlp_norm}
      - {stored: norm.weight, parts: final_norm}

  serial_residual: {}
  full_attention: {}
  alternating_window: {}
  optional_window:
    fields: {use_sliding_window: false}

  # The model's state dict has the query, key and value apart, while its optimizer holds them as one parameter.
  # Only Llama rotates neighbouring rows, so the other families replace this block below.
  grouped_attention:
    tensors:
      - stored: '{layer}attention.qkv_linear.wqkv.*'
        role: optimizer
        written: &is_fused not target.split_qkv | default(false) and (target.version | default('') | string)[:3] != '0.2'
        parts: [query, key, value]
        steps: [{split: 0, groups: num_key_value_heads}, {unpair_rotary: head_dim, only: [query, key]}]
      - stored: &wq ['{layer}attention.qkv_linear.wq.*', '{layer}attention.wq.*']
        parts: query
        steps: [{unpair_rotary: head_dim}]
      - stored: &wk ['{layer}attention.qkv_linear.wk.*', '{layer}attention.wk.*']
        parts: key
        steps: [{unpair_rotary: head_dim}]
      - &wv {stored: ['{layer}attention.qkv_linear.wv.*', '{layer}attention.wv.*'], parts: value}
      - &wo {stored: '{layer}attention.wo.*', parts: attention_output}
    require_to_write: &without_bias
      - that: not attention_bias or config.model_type == 'gpt_oss'
        warn: true
        else: the attention has biases, which torchtitan's own flavors of this model lack and pass over in silence

  qk_norm:
    tensors:
      - {stored: '{layer}attention.q_norm.weight', parts: query_norm}
      - {stored: '{layer}attention.k_norm.weight', parts: key_norm}

  attention_sinks:
    tensors:
      - {stored: '{layer}attention.sinks', parts: sinks}

  latent_attention:
    tensors:
      - {stored: '{layer}attention.wq.weight', parts: query}
      - {stored: '{layer}attention.wq_a.weight', parts: query_down}
      - {stored: '{layer}attention.q_norm.weight', parts: query_latent_norm}
      - {stored: '{layer}attention.wq_b.weight', parts: query_up}
      - {stored: '{layer}attention.wkv_a.weight', parts: key_value_down}
      - {stored: '{layer}attention.kv_norm.weight', parts: key_value_latent_norm}
      - {stored: '{layer}attention.wkv_b.weight', parts: key_value_up}
      - {stored: '{layer}attention.wo.weight', parts: attention_output}
    fields: {rope_interleave: true}
    require_to_write:
      - {that: rope_interleave, else: its rotary rows are not in neighbouring pairs (rope_interleave is false)}

  gated_mlp:
    tensors:
      - {stored: '{layer}feed_forward.w1.weight', parts: gate}
      - {stored: '{layer}feed_forward.w3.weight', parts: up}
      - {stored: '{layer}feed_forward.w2.weight', parts: down}

  softmax_router:
    tensors:
      - {stored: '{layer}moe.router.gate.*', parts: router}
    zeros:
      - {stored: &expert_bias ['{layer}moe.expert_bias_E', '{layer}moe.expert_bias'], size: experts}
    dropped: &counts ['{layer}moe.tokens_per_expert', '{layer}moe.tokens_per_expert_E']
  sigmoid_router:
    tensors:
      - {stored: '{layer}moe.router.gate.weight', parts: router}
      - {stored: *expert_bias, parts: score_correction}
    dropped: *counts
  normalized_top_k: {}
  optional_top_k_norm: {}

  routed_experts:
    tensors:
      - stored: ['{layer}moe.routed_experts.inner_experts.w1_EFD', '{layer}moe.experts.w1']
        parts: expert_gate
        steps: &by_expert [{unstack: expert}]
      - stored: ['{layer}moe.routed_experts.inner_experts.w3_EFD', '{layer}moe.experts.w3']
        parts: expert_up
        steps: *by_expert
      - stored: ['{layer}moe.routed_experts.inner_experts.w2_EDF', '{layer}moe.experts.w2']
        parts: expert_down
        steps: *by_expert

  clamped_experts:
    tensors:
      - stored: ['{layer}moe.routed_experts.inner_experts.mlp1_weight_EGD', '{layer}moe.experts.mlp1_weight']
        parts: [expert_gate, expert_up]
        steps: &alternating [{unstack: expert}, {split: 0, groups: expert_size}]
      - stored: ['{layer}moe.routed_experts.inner_experts.mlp1_bias_EG', '{layer}moe.experts.mlp1_bias']
        kind: bias
        parts: [expert_gate, expert_up]
        steps: *alternating
      - stored: ['{layer}moe.routed_experts.inner_experts.mlp2_weight_EDF', '{layer}moe.experts.mlp2_weight']
        parts: expert_down
        steps: *by_expert
      - stored: ['{layer}moe.routed_experts.inner_experts.mlp2_bias_ED', '{layer}moe.experts.mlp2_bias']
        kind: bias
        parts: expert_down
        steps: *by_expert

  shared_experts:
    tensors:
      - {stored: '{layer}moe.shared_experts.w1.weight', parts: shared_gate}
      - {stored: '{layer}moe.shared_experts.w3.weight', parts: shared_up}
      - {stored: '{layer}moe.shared_experts.w2.weight', parts: shared_down}

  multi_token_prediction:
    dropped: mtp_layers.{any}
    reason: transformers' model has no multi-token-prediction layers, and gives the same logits without them

  head:
    tensors:
      - {stored: [lm_head.weight, output.weight], parts: head, steps: *padded}

families:
  qwen3: &rotates_halves
    blocks:
      grouped_attention:
        tensors:
          - stored: '{layer}attention.qkv_linear.wqkv.*'
            role: optimizer
            written: *is_fused
            parts: [query, key, value]
            steps: [{split: 0, groups: num_key_value_heads}]
          - {stored: *wq, parts: query}
          - {stored: *wk, parts: key}
          - *wv
          - *wo
        require_to_write: *without_bias
  qwen3_moe: *rotates_halves
  gpt_oss: *rotates_halves
