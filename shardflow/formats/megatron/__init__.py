"""Megatron-Core's checkpoints: `torch_dist`, and the legacy folders for each rank."""
