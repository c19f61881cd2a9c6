# A family with a block and namings of its own.
name: mixtral
blocks: [embedding, rotary, rms_norm, grouped_attention, experts, head]
own_blocks:
  experts:
    router: {per: layer, shape: [num_local_experts, hidden_size]}
    gate: {per: expert, shape: [intermediate_size, hidden_size]}
    up: {per: expert, shape: [intermediate_size, hidden_size]}
    down: {per: expert, shape: [hidden_size, intermediate_size]}
hub: mixtral_hub.yaml
in_memory: mixtral_in_memory.yaml
namings: [mixtral_in_memory.yaml, mixtral_stacked.yaml]

config: {model_type: mixtral, architectures: [MixtralForCausalLM]}
fields:
  hidden_size: {type: int, from: "shape('embedding.weight')[1]"}
  intermediate_size: {type: int, from: "shape('down.0.0.weight')[1]"}
  num_hidden_layers: {type: int, from: layers}
  num_local_experts: {type: int, from: experts}
  num_attention_heads: {type: int}
  num_key_value_heads: {type: int}
  num_experts_per_tok: {type: int}
  rms_norm_eps: {type: float}
  rope_theta: {type: float}
implied: {head_dim: hidden_size // num_attention_heads, attention_bias: false, output_bias: false}
