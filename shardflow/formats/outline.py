"""What a format's writer hands to the engine."""

from dataclasses import dataclass, field

from shardflow.checkpoint.layout import Layout


@dataclass
class Outline:
    """The target files, and what the user should know about them."""

    layout: Layout
    summary: str
    #: The folder that holds the data and so the manifest, relative to the destination.
    folder: str
    #: A pattern for paths that a reader would take as part of this result. Older ones are removed.
    own_paths: str
    #: Folders to look in for such paths, besides those that the new files go to.
    own_folders: tuple[str, ...] = ()
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
