"""Prefect flows, one per file."""

from shardflow.orchestration import quiet_defaults

quiet_defaults()
