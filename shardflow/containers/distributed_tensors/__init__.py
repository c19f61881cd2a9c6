"""DTensors and ShardedTensors as `torch.save` pickles them: one rank's share of a tensor that several ranks hold."""
