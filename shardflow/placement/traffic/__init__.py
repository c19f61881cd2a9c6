"""The traffic graph: the bytes that each rank sends to each other rank."""
