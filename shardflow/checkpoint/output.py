"""What a format's writer hands to the engine."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from shardflow.checkpoint.account import AccountEntry
from shardflow.checkpoint.layout import Layout


class Superseded(NamedTuple):
    """How an earlier release laid out the same job, and a sentence on what was wrong with that."""

    lay_out: Callable[[], Layout]
    fault: str


@dataclass
class Output:
    """The target files, and what the user should know about them."""

    layout: Layout
    summary: str
    #: The folder that holds the data and so the manifest, relative to the destination.
    folder: str
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    superseded: Superseded | None = None
    #: Those of the notes and warnings that only say what to put in the resuming job's config.
    config_advice: list[str] = field(default_factory=list)
    #: The conversion fills these two in from the layout. `left_out` names in a few words what the account drops.
    account: list[AccountEntry] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)
