"""Stores: pinned ranged reads, and uploads that stay invisible until they are completed."""
