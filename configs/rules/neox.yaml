# GPT-NeoX, with a pipeline or without. It is picked when the checkpoint holds NeoX's `args`.
format_version: 1
model: {qkv_order: by_kind, head_split: column}
rules:
  - match: '.*\.word_embeddings\.weight'
    rule: split
    axis: 0
    vocabulary: true
  - match: '.*\.final_linear\.weight'
    when: {head_split: row}
    rule: split
    axis: 1
    vocabulary: true
  - match: '.*\.final_linear\.weight'
    rule: split
    axis: 0
    vocabulary: true

  # With grouped queries a shard is its queries, then its keys, then its values. Otherwise rows are ordered by head.
  - match: '.*\.attention\.query_key_value\.(weight|bias)'
    when: {grouped_queries: true, qkv_order: by_kind}
    rule: split
    axis: 0
    parts: [heads, kv_heads, kv_heads]
    heads: kv_heads
  - match: '.*\.attention\.query_key_value\.(weight|bias)'
    rule: split
    axis: 0
    heads: kv_heads
  - match: '.*\.attention\.dense\.weight'
    rule: split
    axis: 1
    heads: heads

  - match: '.*\.mlp\.(dense_h_to_4h|linear1)\.(weight|bias)'
    when: {gated_mlp: true}
    rule: split
    axis: 0
    parts: 2
  - match: '.*\.mlp\.(dense_h_to_4h|linear1|w1|w3)\.(weight|bias)'
    rule: split
    axis: 0
  - match: '.*\.mlp\.(dense_4h_to_h|linear2|w2)\.weight'
    rule: split
    axis: 1

  # With gpt_j_residual each rank adds its bias before the all-reduce.
  - match: '.*\.(attention\.dense|mlp\.(dense_4h_to_h|linear2|w2))\.bias'
    when: {parallel_residual: true}
    rule: summed
  - match:
      - '.*\.(attention\.dense|mlp\.(dense_4h_to_h|linear2|w2))\.bias'
      - '.*\.(input_layernorm|post_attention_layernorm|norm)\.(weight|bias|scale|g)'
      - '.*\.(position_embeddings|tokentype_embeddings)\.weight'
      - '.*\.(inv_freq|_extra_state)'
    rule: replicated

pipeline:
  before_blocks: _pre_transformer_block
  after_blocks: _post_transformer_block
