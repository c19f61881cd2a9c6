"""Merges a LoRA adapter into its base model, for `export --merge-lora`."""
