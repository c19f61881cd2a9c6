"""Finds each tensor of one model in several checkpoints of it, and refuses checkpoints of different models."""

import re
from collections.abc import Mapping, Sequence

from shardflow.checkpoint.dtypes import CASTABLE
from shardflow.checkpoint.model import Tensor
from shardflow.conversion.casts import named_tensors
from shardflow.conversion.exported import Exported
from shardflow.errors import CheckpointError
from shardflow.text import counted

_HEAD = re.compile(r"(.+\.)?(lm_head|embed_out)\.weight")
_EMBEDDING = re.compile(r"(.+\.)?(embed_tokens|wte|word_embeddings|embed_in)\.weight")
_OTHER_NAMES = "If only their names differ, pass --hf auto or --rename. To do without a tensor, pass --exclude."
_OTHER_ROWS = "If a training checkpoint pads its vocabulary, give the real size with --vocab-size."


def counterparts(sources: Sequence[tuple[str, Exported]]) -> dict[str, list[Tensor]]:
    """For each name, return every source's tensor. A source may hold a tied tensor under only one of its names."""
    held = [named_tensors(export.model) for _, export in sources]
    ties: dict[str, set[str]] = {}
    for tie in (tie for _, export in sources for tie in export.model.aliases.items()):
        names = {*tie, *(name for end in tie for name in ties.get(end, ()))}
        ties |= dict.fromkeys(names, names)

    def find(name: str, tensors: Mapping[str, Tensor], export: Exported) -> Tensor | None:
        if name in tensors:
            return tensors[name]
        others = sorted(ties.get(name, set()) & tensors.keys())
        if _HEAD.fullmatch(name):
            is_tied = export.described_by.get("tie_word_embeddings")
            others = [] if is_tied is False else others or list(filter(_EMBEDDING.fullmatch, tensors)) * bool(is_tied)
        return tensors[others[0]] if len({tensors[other].name for other in others}) == 1 else None

    rows = {
        name: [find(name, tensors, export) for tensors, (_, export) in zip(held, sources, strict=True)]
        for name in dict.fromkeys(name for tensors in held for name in tensors)
    }
    return refuse_unlike([url for url, _ in sources], rows)


def refuse_unlike(urls: Sequence[str], rows: Mapping[str, Sequence[Tensor | None]]) -> dict[str, list[Tensor]]:
    """Return `rows` if each has a tensor of one shape from every source. Floats of different types are alike."""
    faults, remedies = [], dict[str, None]()
    for name, row in rows.items():
        (url, first), *others = [(url, tensor) for url, tensor in zip(urls, row, strict=True) if tensor]
        if None in row:
            faults.append(f"{name} is in {url}, and not in {urls[row.index(None)]}.")
            remedies[_OTHER_NAMES] = None
        elif unlike := [(at, one.shape) for at, one in others if one.shape != first.shape]:
            at, shape = unlike[0]
            faults.append(f"{name} has the shape {list(first.shape)} in {url}, and {list(shape)} in {at}.")
            if shape[1:] == first.shape[1:] and re.search(r"embed|wte|head|output_layer", name):
                remedies[_OTHER_ROWS] = None
        elif typed := [
            (at, t.dtype) for at, t in others if t.dtype != first.dtype and {t.dtype, first.dtype} - CASTABLE
        ]:
            faults.append(f"{name} is {first.dtype} in {url}, and {typed[0][1]} in {typed[0][0]}.")
    if faults:
        heading = f"The sources do not hold the same model ({counted(len(faults), 'tensor')}):"
        remedy = " ".join(remedies) or "Give checkpoints of one model."
        raise CheckpointError.listing(heading, faults, None, remedy=remedy)
    return {name: list(filter(None, row)) for name, row in rows.items()}
