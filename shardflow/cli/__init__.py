"""The `shardflow` command."""
