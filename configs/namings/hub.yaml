# How transformers' models are stored on the Hugging Face hub. docs/families.md explains the keys.
format_version: 1
framework: transformers
layer: model.layers.{i}.
lists_tied_head: true
carries_config: true

blocks:
  embedding:
    tensors:
      - {stored: model.embed_tokens.weight, parts: embedding, steps: &padded [{pad: vocab_size}]}
  rotary:
    dropped: ['model.layers.{n}.self_attn.rotary_emb.inv_freq', model.rotary_emb.inv_freq]
  rms_norm:
    tensors:
      - {stored: '{layer}input_layernorm.weight', parts: attention_norm}
      - {stored: '{layer}post_attention_layernorm.weight', parts: mlp_norm}
      - {stored: model.norm.weight, parts: final_norm}
  grouped_attention:
    tensors:
      - {stored: '{layer}self_attn.q_proj.*', parts: query}
      - {stored: '{layer}self_attn.k_proj.*', parts: key}
      - {stored: '{layer}self_attn.v_proj.*', parts: value}
      - {stored: '{layer}self_attn.o_proj.*', parts: attention_output}
  qk_norm:
    tensors:
      - {stored: '{layer}self_attn.q_norm.weight', parts: query_norm}
      - {stored: '{layer}self_attn.k_norm.weight', parts: key_norm}
  attention_sinks:
    tensors:
      - {stored: '{layer}self_attn.sinks', parts: sinks}
  latent_attention:
    tensors:
      - {stored: '{layer}self_attn.q_proj.weight', parts: query}
      - {stored: '{layer}self_attn.q_a_proj.*', parts: query_down}
      - {stored: '{layer}self_attn.q_a_layernorm.weight', parts: query_latent_norm}
      - {stored: '{layer}self_attn.q_b_proj.weight', parts: query_up}
      - {stored: '{layer}self_attn.kv_a_proj_with_mqa.*', parts: key_value_down}
      - {stored: '{layer}self_attn.kv_a_layernorm.weight', parts: key_value_latent_norm}
      - {stored: '{layer}self_attn.kv_b_proj.weight', parts: key_value_up}
      - {stored: '{layer}self_attn.o_proj.*', parts: attention_output}
  mlp:
    tensors:
      - {stored: '{layer}mlp.dense_h_to_4h.*', parts: up}
      - {stored: '{layer}mlp.dense_4h_to_h.*', parts: down}
  gated_mlp:
    tensors:
      - {stored: '{layer}mlp.gate_proj.*', parts: gate}
      - {stored: '{layer}mlp.up_proj.*', parts: up}
      - {stored: '{layer}mlp.down_proj.*', parts: down}
  softmax_router:
    tensors:
      - {stored: '{layer}mlp.gate.weight', parts: router}
  sigmoid_router:
    tensors:
      - {stored: '{layer}mlp.gate.weight', parts: router}
      - {stored: '{layer}mlp.gate.e_score_correction_bias', parts: score_correction}
  routed_experts:
    tensors:
      - {stored: '{layer}mlp.experts.{e}.gate_proj.weight', parts: expert_gate}
      - {stored: '{layer}mlp.experts.{e}.up_proj.weight', parts: expert_up}
      - {stored: '{layer}mlp.experts.{e}.down_proj.weight', parts: expert_down}
  clamped_experts:
    tensors:
      # Gate and up alternate.
      - stored: '{layer}mlp.experts.gate_up_proj'
        parts: [expert_gate, expert_up]
        steps: [{unstack: expert}, {transpose: true}, {split: 0, groups: expert_size}]
      - stored: '{layer}mlp.experts.gate_up_proj_bias'
        kind: bias
        parts: [expert_gate, expert_up]
        steps: [{unstack: expert}, {split: 0, groups: expert_size}]
      - {stored: '{layer}mlp.experts.down_proj', parts: expert_down, steps: [{unstack: expert}, {transpose: true}]}
      - {stored: '{layer}mlp.experts.down_proj_bias', kind: bias, parts: expert_down, steps: [{unstack: expert}]}
  shared_experts:
    tensors:
      - {stored: '{layer}mlp.shared_experts.gate_proj.weight', parts: shared_gate}
      - {stored: '{layer}mlp.shared_experts.up_proj.weight', parts: shared_up}
      - {stored: '{layer}mlp.shared_experts.down_proj.weight', parts: shared_down}
  gated_shared_expert:
    tensors:
      - {stored: '{layer}mlp.shared_expert.gate_proj.weight', parts: shared_gate}
      - {stored: '{layer}mlp.shared_expert.up_proj.weight', parts: shared_up}
      - {stored: '{layer}mlp.shared_expert.down_proj.weight', parts: shared_down}
      - {stored: '{layer}mlp.shared_expert_gate.weight', parts: shared_scale}
  multi_token_prediction:
    # DeepSeek's own releases number them after the model's layers.
    dropped_layers: '{layer}eh_proj.weight'
    reason: transformers' model has no multi-token-prediction layers, and gives the same logits without them
  head:
    tensors:
      - {stored: lm_head.weight, parts: head, steps: *padded}

families:
  mixtral:
    blocks:
      softmax_router:
        tensors:
          - {stored: '{layer}block_sparse_moe.gate.weight', parts: router}
      routed_experts:
        tensors:
          - {stored: '{layer}block_sparse_moe.experts.{e}.w1.weight', parts: expert_gate}
          - {stored: '{layer}block_sparse_moe.experts.{e}.w3.weight', parts: expert_up}
          - {stored: '{layer}block_sparse_moe.experts.{e}.w2.weight', parts: expert_down}
  gpt_oss:
    blocks:
      softmax_router:
        tensors:
          - {stored: '{layer}mlp.router.*', parts: router}
  # These two are older than the names above.
  neox:
    layer: gpt_neox.layers.{i}.
    blocks:
      embedding:
        tensors:
          - {stored: gpt_neox.embed_in.weight, parts: embedding, steps: *padded}
      layer_norm:
        tensors:
          - {stored: '{layer}input_layernorm.*', parts: attention_norm}
          - {stored: '{layer}post_attention_layernorm.*', parts: mlp_norm}
          - {stored: gpt_neox.final_layer_norm.*, parts: final_norm}
      attention:
        tensors:
          - stored: '{layer}attention.query_key_value.*'
            parts: [query, key, value]
            steps: &by_head [{split: 0, groups: num_attention_heads}]
          - {stored: '{layer}attention.dense.*', parts: attention_output}
        dropped:
          - gpt_neox.layers.{n}.attention.bias
          - gpt_neox.layers.{n}.attention.masked_bias
          - gpt_neox.layers.{n}.attention.rotary_emb.inv_freq
      head:
        tensors:
          # transformers 5 calls it lm_head in memory.
          - {stored: [embed_out.weight, lm_head.weight], parts: head, steps: *padded}
  bloom:
    layer: transformer.h.{i}.
    blocks:
      embedding:
        tensors:
          - {stored: transformer.word_embeddings.weight, parts: embedding, steps: *padded}
      embedding_norm:
        tensors:
          - {stored: transformer.word_embeddings_layernorm.*, parts: embedding_norm}
      layer_norm:
        tensors:
          - {stored: '{layer}input_layernorm.*', parts: attention_norm}
          - {stored: '{layer}post_attention_layernorm.*', parts: mlp_norm}
          - {stored: transformer.ln_f.*, parts: final_norm}
      attention:
        tensors:
          - {stored: '{layer}self_attention.query_key_value.*', parts: [query, key, value], steps: *by_head}
          - {stored: '{layer}self_attention.dense.*', parts: attention_output}
