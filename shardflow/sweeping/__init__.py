"""Decides which of the checkpoints under a root are whole, wanted and not yet converted."""
