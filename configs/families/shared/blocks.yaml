# The blocks that families are made of, each with its parts. docs/families.md explains the keys.
# Rows are in the order of transformers' Llama: head by head, with the rotary halves one after the other.

embedding:
  embedding: {shape: [vocab_size, hidden_size]}
embedding_norm:
  embedding_norm: {shape: [hidden_size], bias: true}
head:
  head: {shape: [vocab_size, hidden_size]}

rms_norm:
  attention_norm: {per: layer, shape: [hidden_size]}
  mlp_norm: {per: layer, shape: [hidden_size]}
  final_norm: {shape: [hidden_size]}
layer_norm:
  attention_norm: {per: layer, shape: [hidden_size], bias: true}
  mlp_norm: {per: layer, shape: [hidden_size], bias: true}
  final_norm: {shape: [hidden_size], bias: true}

# Each query head has its own key and value.
attention:
  query: {per: layer, shape: [hidden_size, hidden_size], bias: attention_bias}
  key: {per: layer, shape: [hidden_size, hidden_size], bias: attention_bias}
  value: {per: layer, shape: [hidden_size, hidden_size], bias: attention_bias}
  attention_output: {per: layer, shape: [hidden_size, hidden_size], bias: attention_bias}
# Several query heads may share a key and a value.
grouped_attention:
  query: {per: layer, shape: [num_attention_heads * head_dim, hidden_size], bias: attention_bias}
  key: {per: layer, shape: [num_key_value_heads * head_dim, hidden_size], bias: attention_bias}
  value: {per: layer, shape: [num_key_value_heads * head_dim, hidden_size], bias: attention_bias}
  attention_output: {per: layer, shape: [hidden_size, num_attention_heads * head_dim], bias: output_bias}
# Each head's query and key are normalized.
qk_norm:
  query_norm: {per: layer, shape: [head_dim]}
  key_norm: {per: layer, shape: [head_dim]}
# Each head has a learned score that takes part in the softmax and attends to nothing.
attention_sinks:
  sinks: {per: layer, shape: [num_attention_heads]}
# DeepSeek's MLA. Keys and values pass through a low rank, and so do queries unless q_lora_rank is null.
latent_attention:
  query: {per: layer, when: not q_lora_rank, shape: [query_size, hidden_size]}
  query_down: {per: layer, when: q_lora_rank, shape: [q_lora_rank, hidden_size], bias: attention_bias}
  query_latent_norm: {per: layer, when: q_lora_rank, shape: [q_lora_rank]}
  query_up: {per: layer, when: q_lora_rank, shape: [query_size, q_lora_rank]}
  key_value_down: {per: layer, shape: [kv_lora_rank + qk_rope_head_dim, hidden_size], bias: attention_bias}
  key_value_latent_norm: {per: layer, shape: [kv_lora_rank]}
  key_value_up: {per: layer, shape: [num_attention_heads * (qk_nope_head_dim + v_head_dim), kv_lora_rank]}
  attention_output: {per: layer, shape: [hidden_size, num_attention_heads * v_head_dim], bias: attention_bias}

mlp:
  up: {per: layer, shape: [intermediate_size, hidden_size], bias: true}
  down: {per: layer, shape: [hidden_size, intermediate_size], bias: true}
gated_mlp:
  gate: {per: layer, shape: [intermediate_size, hidden_size], bias: mlp_bias}
  up: {per: layer, shape: [intermediate_size, hidden_size], bias: mlp_bias}
  down: {per: layer, shape: [hidden_size, intermediate_size], bias: mlp_bias}

# The router takes the softmax of its scores, and picks the highest.
softmax_router:
  router: {per: layer, shape: [experts, hidden_size], bias: router_bias}
# The router takes the sigmoid of its scores. It picks by those plus a correction, among the best groups of experts.
sigmoid_router:
  router: {per: layer, shape: [experts, hidden_size]}
  score_correction: {per: layer, shape: [experts], buffer: true}
routed_experts:
  expert_gate: {per: expert, shape: [expert_size, hidden_size]}
  expert_up: {per: expert, shape: [expert_size, hidden_size]}
  expert_down: {per: expert, shape: [hidden_size, expert_size]}
# gpt-oss's experts, which have biases and clamp their activations.
clamped_experts:
  expert_gate: {per: expert, shape: [expert_size, hidden_size], bias: true}
  expert_up: {per: expert, shape: [expert_size, hidden_size], bias: true}
  expert_down: {per: expert, shape: [hidden_size, expert_size], bias: true}
# Every token passes through these. Several of them are stored as one wider expert.
shared_experts:
  shared_gate: {per: layer, shape: [shared_size, hidden_size]}
  shared_up: {per: layer, shape: [shared_size, hidden_size]}
  shared_down: {per: layer, shape: [hidden_size, shared_size]}
# One shared expert, whose output is scaled by a learned gate.
gated_shared_expert:
  shared_gate: {per: layer, shape: [shared_size, hidden_size]}
  shared_up: {per: layer, shape: [shared_size, hidden_size]}
  shared_down: {per: layer, shape: [hidden_size, shared_size]}
  shared_scale: {per: layer, shape: [1, hidden_size]}

# The rest have no tensors. A naming says which of a run's settings describe them, and which contradict them.
rotary: {}  # Positions rotate the whole of each head.
partial_rotary: {}  # Positions rotate the fraction rotary_pct of each head.
full_attention: {}  # Every layer attends to all earlier tokens.
sliding_window: {}  # Every layer attends to the last sliding_window tokens, unless that is null.
optional_window: {}  # With use_sliding_window, some layers attend within a window.
alternating_window: {}  # The layers that layer_types names, by default every other one, attend within a window.
normalized_top_k: {}  # The chosen experts' weights always sum to 1.
optional_top_k_norm: {}  # They do so with norm_topk_prob.
multi_token_prediction: {}  # Training may add layers that predict further tokens. transformers' model has none.
alibi: {}  # Positions are a bias on the attention scores.
serial_residual: {}  # The MLP follows attention, and each residual starts before its norm.
parallel_residual: {}  # With use_parallel_residual, attention and the MLP run side by side.
post_norm_residual: {}  # With apply_residual_connection_post_layernorm, each residual starts after its norm.
