"""Prefect tasks, one per stage. Each is a thin wrapper: retries, memory and progress live in the engine."""

from shardflow.orchestration import quiet_defaults

quiet_defaults()
