# transformers' BLOOM: ALiBi, a norm after the embedding, a tied head. docs/export.md explains the keys.
format_version: 1
config: {model_type: bloom, architectures: [BloomForCausalLM]}

tensors:
  transformer.word_embeddings.weight: [vocab_size, hidden_size]
  transformer.word_embeddings_layernorm.*: [hidden_size]
  transformer.h.{i}.input_layernorm.*: [hidden_size]
  transformer.h.{i}.self_attention.query_key_value.weight: [3 * hidden_size, hidden_size]
  transformer.h.{i}.self_attention.query_key_value.bias: [3 * hidden_size]
  transformer.h.{i}.self_attention.dense.weight: [hidden_size, hidden_size]
  transformer.h.{i}.self_attention.dense.bias: [hidden_size]
  transformer.h.{i}.post_attention_layernorm.*: [hidden_size]
  transformer.h.{i}.mlp.dense_h_to_4h.weight: [4 * hidden_size, hidden_size]
  transformer.h.{i}.mlp.dense_h_to_4h.bias: [4 * hidden_size]
  transformer.h.{i}.mlp.dense_4h_to_h.weight: [hidden_size, 4 * hidden_size]
  transformer.h.{i}.mlp.dense_4h_to_h.bias: [hidden_size]
  transformer.ln_f.*: [hidden_size]
  lm_head.weight: [vocab_size, hidden_size]
embedding: transformer.word_embeddings.weight
head: lm_head.weight

fields:
  hidden_size: {type: int, also: [n_embed], from: "shape('transformer.word_embeddings.weight')[1]"}
  n_layer: {type: int, also: [num_hidden_layers], from: blocks}
  n_head: {type: int, also: [num_attention_heads]}
  layer_norm_epsilon: {type: float, may_differ: true}
  apply_residual_connection_post_layernorm: {type: bool}
require:
  - {that: hidden_size % n_head == 0, else: the heads do not divide the hidden size}

sources:
  BigScience Megatron-DeepSpeed:
    blocks: ['{i}.', 'language_model.encoder.layers.{i}.']
    tensors:
      transformer.word_embeddings.weight:
        - tied_modules.embed.word_embeddings.weight
        - language_model.embedding.word_embeddings.weight
      transformer.word_embeddings_layernorm.*:
        - tied_modules.embed.word_embeddings.norm.*
        - language_model.embedding.word_embeddings.norm.*
      transformer.h.{i}.input_layernorm.*: '{block}input_layernorm.*'
      # Both order its rows by head: a head's query, key and value, then the next head's.
      transformer.h.{i}.self_attention.query_key_value.*: '{block}self_attention.query_key_value.*'
      transformer.h.{i}.self_attention.dense.*: '{block}self_attention.dense.*'
      transformer.h.{i}.post_attention_layernorm.*: '{block}post_attention_layernorm.*'
      transformer.h.{i}.mlp.dense_h_to_4h.*: '{block}mlp.dense_h_to_4h.*'
      transformer.h.{i}.mlp.dense_4h_to_h.*: '{block}mlp.dense_4h_to_h.*'
      transformer.ln_f.*: ['{n}.*', language_model.encoder.final_layernorm.*]
    fields:
      n_layer: args.num_layers
      hidden_size: args.hidden_size
      n_head: args.num_attention_heads
      layer_norm_epsilon: args.layernorm_epsilon
      # A switch that the run's arguments lack was off.
      apply_residual_connection_post_layernorm: >-
        args.apply_residual_connection_post_layernorm | default(false) if args.num_layers is defined
        else args.apply_residual_connection_post_layernorm
    require:
      - {that: "args.position_embedding_type in (3, 'alibi')", else: its positions are not ALiBi}
      - {that: args.glu_activation is undefined, else: its MLP is gated}
      - that: args.bias_gelu_fusion or args.openai_gelu | default(false)
        warn: true
        else: the run used the exact GELU, and transformers' BLOOM uses the tanh form, so logits differ slightly
