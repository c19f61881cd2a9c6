"""Converts all the engines of one save together.

accelerate saves each DeepSpeed model of a job under a tag of its own: `pytorch_model`, `pytorch_model_1` and so on.
`latest` names only the last, but the job loads them all.
"""

import posixpath
import re

from msgspec import structs

from shardflow.checkpoint.layout import Layout, Literal, Region
from shardflow.checkpoint.model import Checkpoint, Sources
from shardflow.checkpoint.output import Output, Superseded
from shardflow.conversion.reading import read_checkpoint
from shardflow.conversion.target_format import target_format
from shardflow.conversion.writing import lay_out
from shardflow.formats import detection
from shardflow.formats.protocol import Found, Shape
from shardflow.options.formats import Export, Reshape
from shardflow.options.jobs import Source
from shardflow.storage.base import Store
from shardflow.text import natural_key, some

_ENGINE_TAG = re.compile(r"pytorch_model(_[0-9]+)?")


def other_engines(found: Found, given: Store, tag: str | None) -> list[str]:
    """Return the tags of the save's other engines. There are none if the user chose one, by `tag` or by its path."""
    chosen = (tag, given.root) if tag else (given.root,)
    if found.format.shape is not Shape.TAGGED or not _ENGINE_TAG.fullmatch(found.tag):
        return []
    if found.tag in map(posixpath.basename, chosen):
        return []
    folders = found.root.list_folder().folders
    return sorted((name for name in folders if name != found.tag and _ENGINE_TAG.fullmatch(name)), key=natural_key)


def add_engines(
    output: Output, first: Checkpoint, root: Store, tags: list[str], source: Source, target: Export | Reshape
) -> list[Checkpoint]:
    """Add the engines under `tags` to the output of the `first`, and return them as they were read."""
    if not tags:
        return []
    if target_format(first, target).shape is not Shape.TAGGED:
        output.warnings.append(
            f"{root.url()} also holds the models {some(tags)}, and this result has only {first.tag}. "
            "Convert each of the others to a folder of its own, with --tag."
        )
        return []
    sources = output.layout.sources
    alone = structs.replace(output.layout, sources=Sources(list(sources.files), list(sources.stripes)))
    fault = f"An earlier release wrote this result, which lacks {some(tags)}."
    output.superseded = Superseded(lambda: alone, fault)
    engines = []
    for tag in tags:
        found = detection.discover(root, tag)
        engines.append(read_checkpoint(found, source.reading, source.options, sources))
        more = lay_out(engines[-1], found, source, target)
        output.layout = _joined(output.layout, more.layout)
        output.notes += [f"{tag}: {note}" for note in more.notes if note not in output.notes]
        warnings = (*engines[-1].warnings, *more.warnings)
        output.warnings += [f"{tag}: {warning}" for warning in warnings if warning not in output.warnings]
    output.notes.append(f"Each engine is written under its own tag: {some([*tags, first.tag])}.")
    return engines


def _joined(first: Layout, second: Layout) -> Layout:
    """Join two layouts of the same sources. Of a file that both have, such as `latest`, the first's is kept."""

    def moved(segment: Literal | Region) -> Literal | Region:
        if isinstance(segment, Literal):
            return Literal(segment.index + len(first.literals))
        return structs.replace(segment, run=segment.run + len(first.runs))

    runs = [structs.replace(run, tensors=tuple(at + len(first.tensors) for at in run.tensors)) for run in second.runs]
    taken = {file.path for file in first.files}
    files = [structs.replace(f, segments=list(map(moved, f.segments))) for f in second.files if f.path not in taken]
    tensors, literals = first.tensors + second.tensors, first.literals + second.literals
    return Layout(first.sources, tensors, first.runs + runs, literals, files + first.files)
