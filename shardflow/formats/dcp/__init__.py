"""PyTorch Distributed Checkpoint, by byte range and with no process group."""
