# transformers' decoders with separate projections, as DeepSpeed's AutoTP splits them.
format_version: 1
autotp: true
rules:
  - match: '.*\.self_attn\.(q|k|v)_proj\.(weight|bias)'
    rule: split
    axis: 0
    heads: kv_heads
  - match: '.*\.self_attn\.o_proj\.weight'
    rule: split
    axis: 1
    heads: kv_heads
  - match: '.*\.mlp\.(gate|up)_proj\.(weight|bias)'
    rule: split
    axis: 0
  - match: '.*\.mlp\.down_proj\.weight'
    rule: split
    axis: 1
  - match: '(.*\.)?lm_head\.(weight|bias)'
    rule: split
    axis: 0
  # A tied embedding is the head's weight, and is split with it.
  - match: '(.*\.)?embed_tokens\.weight'
    when: {tied_head: true}
    rule: split
    axis: 0
  - match:
      - '(.*\.)?embed_tokens\.weight'
      - '.*\.(o|down)_proj\.bias'
      - '(.*[._])?(layer)?norm\.(weight|bias)'
      - '.*\.inv_freq'
    rule: replicated
