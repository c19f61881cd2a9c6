# How transformers 5 holds a model in memory, which is what DeepSpeed, FSDP and verl save. docs/families.md explains the keys.
extends: hub

blocks:
  routed_experts:
    tensors:
      - stored: '{layer}mlp.experts.gate_up_proj'
        parts: [expert_gate, expert_up]
        steps: [{unstack: expert}, {split: 0}]
      - {stored: '{layer}mlp.experts.down_proj', parts: expert_down, steps: [{unstack: expert}]}

order:
  - model.embed_tokens.weight
  - '{layer}self_attn.sinks'
  - '{layer}self_attn.q_proj.*'
  - '{layer}self_attn.k_proj.*'
  - '{layer}self_attn.v_proj.*'
  - '{layer}self_attn.o_proj.*'
  - '{layer}self_attn.q_norm.weight'
  - '{layer}self_attn.k_norm.weight'
  - '{layer}mlp.gate_proj.*'
  - '{layer}mlp.up_proj.*'
  - '{layer}mlp.down_proj.*'
  - '{layer}mlp.router.*'
  - '{layer}mlp.gate.weight'
  - '{layer}mlp.experts.gate_up_proj'
  - '{layer}mlp.experts.gate_up_proj_bias'
  - '{layer}mlp.experts.down_proj'
  - '{layer}mlp.experts.down_proj_bias'
  - '{layer}mlp.shared_expert.gate_proj.weight'
  - '{layer}mlp.shared_expert.up_proj.weight'
  - '{layer}mlp.shared_expert.down_proj.weight'
  - '{layer}mlp.shared_expert_gate.weight'
  - '{layer}input_layernorm.weight'
  - '{layer}post_attention_layernorm.weight'
  - model.norm.weight
  - lm_head.weight

families:
  mixtral: null
  # These two have their experts before their router.
  qwen3_moe: &experts_first
    order:
      - model.embed_tokens.weight
      - '{layer}self_attn.q_proj.*'
      - '{layer}self_attn.k_proj.*'
      - '{layer}self_attn.v_proj.*'
      - '{layer}self_attn.q_a_proj.*'
      - '{layer}self_attn.q_a_layernorm.weight'
      - '{layer}self_attn.q_b_proj.weight'
      - '{layer}self_attn.kv_a_proj_with_mqa.*'
      - '{layer}self_attn.kv_a_layernorm.weight'
      - '{layer}self_attn.kv_b_proj.weight'
      - '{layer}self_attn.o_proj.*'
      - '{layer}self_attn.q_norm.weight'
      - '{layer}self_attn.k_norm.weight'
      - '{layer}mlp.gate_proj.weight'
      - '{layer}mlp.up_proj.weight'
      - '{layer}mlp.down_proj.weight'
      - '{layer}mlp.experts.gate_up_proj'
      - '{layer}mlp.experts.down_proj'
      - '{layer}mlp.gate.weight'
      - '{layer}mlp.gate.e_score_correction_bias'
      - '{layer}mlp.shared_experts.gate_proj.weight'
      - '{layer}mlp.shared_experts.up_proj.weight'
      - '{layer}mlp.shared_experts.down_proj.weight'
      - '{layer}input_layernorm.weight'
      - '{layer}post_attention_layernorm.weight'
      - model.norm.weight
      - lm_head.weight
  deepseek_v3: *experts_first
  neox:
    blocks:
      head:
        tensors:
          - {stored: lm_head.weight, parts: head, steps: [{pad: vocab_size}]}
    order:
      - gpt_neox.embed_in.weight
      - '{layer}input_layernorm.*'
      - '{layer}post_attention_layernorm.*'
      - '{layer}attention.query_key_value.*'
      - '{layer}attention.dense.*'
      - '{layer}mlp.dense_h_to_4h.*'
      - '{layer}mlp.dense_4h_to_h.*'
      - gpt_neox.final_layer_norm.*
      - lm_head.weight
  bloom:
    order:
      - transformer.word_embeddings.weight
      - transformer.word_embeddings_layernorm.*
      - '{layer}input_layernorm.*'
      - '{layer}self_attention.query_key_value.*'
      - '{layer}self_attention.dense.*'
      - '{layer}post_attention_layernorm.*'
      - '{layer}mlp.dense_h_to_4h.*'
      - '{layer}mlp.dense_4h_to_h.*'
      - transformer.ln_f.*
      - lm_head.weight
