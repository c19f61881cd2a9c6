"""Profiler traces: reading them, and saying where each step's time went."""
