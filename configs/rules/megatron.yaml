# Megatron-DeepSpeed's GPT, with a pipeline or without. It is picked when the checkpoint holds Megatron's `args`.
format_version: 1
model: {qkv_order: by_head}
rules:
  - match: '(.*\.)?(word_embeddings|lm_head|output_layer)\.weight'
    rule: split
    axis: 0
    vocabulary: true

  # Rows are ordered by key/value head, so shards join as they are.
  - match: '.*\.self_attention\.query_key_value\.(weight|bias)'
    when: {qkv_order: by_head}
    rule: split
    axis: 0
    heads: kv_heads
  - match: '.*\.self_attention\.query_key_value\.(weight|bias)'
    when: {qkv_order: by_kind}
    rule: split
    axis: 0
    parts: [heads, kv_heads, kv_heads]
    heads: kv_heads
  - match: '.*\.(self_|inter_)attention\.query\.(weight|bias)'
    rule: split
    axis: 0
    heads: heads
  - match: '.*\.(self_|inter_)attention\.key_value\.(weight|bias)'
    rule: split
    axis: 0
    heads: kv_heads
  - match: '.*\.(self_|inter_)attention\.dense\.weight'
    rule: split
    axis: 1
    heads: heads

  - match: '.*\.dense_h_to_4h\.(weight|bias)'
    when: {gated_mlp: true}
    rule: split
    axis: 0
    parts: 2
  - match: '.*\.dense_h_to_4h\.(weight|bias)'
    rule: split
    axis: 0
  - match: '.*\.dense_4h_to_h\.weight'
    rule: split
    axis: 1

  - match:
      - '.*\.((self_|inter_)attention\.dense|dense_4h_to_h)\.bias'
      - '.*\.(input|post_attention|post_inter_attention|final)_(layer)?norm\.(weight|bias)'
      - '[0-9]+\.(weight|bias)'  # The final norm of a pipeline.
      - '(.*\.)?(position_embeddings|tokentype_embeddings)\.weight'
      - '.*\.word_embeddings\.norm\.(weight|bias)'
      - '.*\.(inv_freq|_extra_state)'
      - '.*\.deepspeed_moe\.gate\.wg\.weight'
      - '.*\.mlp\.coefficient\.(weight|bias)'
    rule: replicated

pipeline:
  first_use_only: '.*\.word_embeddings\.norm\..*'
