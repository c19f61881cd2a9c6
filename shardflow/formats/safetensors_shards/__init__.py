"""Sharded safetensors: each rank's boxes of tensors in its own files, as HuggingFaceStorageWriter saves them."""
