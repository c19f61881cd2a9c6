"""Puts a job's account into its output, or refuses the job."""

from collections.abc import Iterable, Sequence

from shardflow.checkpoint.layout import Layout
from shardflow.checkpoint.model import Checkpoint
from shardflow.checkpoint.output import Output
from shardflow.conversion.account.files import ANOTHER_MODEL, file_lines
from shardflow.conversion.account.folding import Line, entries, folded
from shardflow.conversion.account.keys import NO_PLACE, UNUSED, Keys
from shardflow.conversion.joining import Member
from shardflow.errors import UnsupportedError
from shardflow.options.formats import Export, Reshape
from shardflow.storage.base import Store
from shardflow.text import some

_MAX_TOPICS = 50
#: The reasons that no reader or writer gave, so that nothing shows the loss to be harmless.
_WARNINGS = {
    NO_PLACE: "These hold tensors that the target's format has no place for, and are left out: {}.",
    UNUSED: "These hold tensors that the source's format does not describe, and are left out: {}.",
    ANOTHER_MODEL: "These lie beside the checkpoint and are left out: {}. "
    "If one is another model, convert it by its own path before you delete the source.",
}


def settle(
    engines: list[Checkpoint],
    output: Output,
    target: Export | Reshape,
    given: Store,
    root: Store,
    others: Sequence[tuple[Member, Layout]] = (),
) -> None:
    """`engines` are the checkpoints that the output holds, usually one. `given` is the path that the user named.

    `others` are the job's further sources, each with the layout as it looks from there. Their keys follow their URL.
    """
    checkpoint, lines = engines[0], []
    for engine in engines:
        folder = f"{engine.tag}/" * (len(engines) > 1)
        lines += [one._replace(key=folder + one.key) for one in Keys(engine, output.layout, target).lines(folder)]
    for other, layout in others:
        lines += _of(other, Keys(other.checkpoint, layout, target).lines(""))
    if lost := [line for line in lines if line.fate in ("dropped", "trimmed") and not line.reason]:
        names = folded(line.key + " (in part)" * (line.fate == "trimmed") for line in lost)
        raise UnsupportedError(
            f"{checkpoint.url} holds tensors that this job would lose, for no known reason: {some(names, 12)}.\n"
            "Keep the source. Another --format may hold them, and `shardflow migrate` copies the checkpoint as it is."
        )
    lines += file_lines(checkpoint, output.layout, given, root)
    for other, layout in others:
        lines += _of(other, file_lines(other.checkpoint, layout, other.given, other.root))
    for reason, warning in _WARNINGS.items():
        if names := folded(line.key for line in lines if line.reason == reason):
            output.warnings.append(warning.format(some(names)))
    output.account = entries(lines)
    topics = folded(line.topic for line in lines if line.fate == "dropped" and line.topic)
    output.left_out = topics if len(topics) <= _MAX_TOPICS else [*topics[:_MAX_TOPICS], "others"]


def _of(source: Member, lines: Iterable[Line]) -> list[Line]:
    return [line._replace(key=f"{source.checkpoint.url}:{line.key}") for line in lines]
