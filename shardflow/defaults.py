"""Defaults that the command line, the functions and the flows share."""

WORKERS = 4
MEMORY = "256MiB"
MAX_SHARD_SIZE = "5GB"
