# Like Llama, with queries, keys and values fused, and gate and up. AutoTP's own preset for it leaves the head whole.
format_version: 1
preset: llama
rules:
  - match: '.*\.self_attn\.qkv_proj\.weight'
    rule: split
    axis: 0
    parts: [heads, kv_heads, kv_heads]
    heads: kv_heads
  - match: '.*\.mlp\.gate_up_proj\.weight'
    rule: split
    axis: 0
    parts: 2
  - match: '(.*\.)?(lm_head|embed_tokens)\.weight'
    rule: replicated
