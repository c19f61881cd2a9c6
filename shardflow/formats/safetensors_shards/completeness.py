"""Looks for signs of a missing shard that leaves no gap.

Without the last rank's files, each tensor merely ends early, and a layer or an expert can be absent altogether. Only
the config, an index of names, or other tensors of the model can show that.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from shardflow.formats.safetensors_shards.discovery import Description
from shardflow.text import some

Shapes = Mapping[str, tuple[int, ...]]
_EMBEDDING = re.compile(r"(.*\.|)embed_tokens\.weight")
_AS_WIDE_AS_THE_MODEL = r"(norm|layers\.[0-9]+\.(input_layernorm|post_attention_layernorm|self_attn\.o_proj))\.weight"
_EXPERT = re.compile(r"(.+\.experts)\.([0-9]+)\..+")
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")


def _text_config(described: Description) -> Mapping[str, Any]:
    inner = described.config.get("text_config")
    return inner if isinstance(inner, dict) else described.config


def _prefix(shapes: Shapes) -> str | None:
    """Return what the names in transformers' language model begin with, if the shards hold exactly one."""
    found = [match[1] for name, shape in shapes.items() if (match := _EMBEDDING.fullmatch(name)) and len(shape) == 2]
    return found[0] if len(found) == 1 else None


def _known_rows(shapes: Shapes, config: Mapping[str, Any]) -> dict[str, int]:
    """Return the number of rows of those tensors for which the config, or the embedding's width, gives it."""
    prefix = _prefix(shapes)
    if prefix is None:
        return {}
    embedding, wide = f"{prefix}embed_tokens.weight", re.compile(re.escape(prefix) + _AS_WIDE_AS_THE_MODEL)
    rows = dict.fromkeys(filter(wide.fullmatch, shapes), config.get("hidden_size", shapes[embedding][1]))
    if "vocab_size" in config:
        rows |= {name: config["vocab_size"] for name in (embedding, "lm_head.weight") if name in shapes}
    return rows


def _absent(shapes: Shapes, config: Mapping[str, Any]) -> Iterator[str]:
    if (prefix := _prefix(shapes)) is not None:
        layer = re.compile(re.escape(prefix) + r"layers\.([0-9]+)\..+")
        found = {int(match[1]) for name in shapes if (match := layer.fullmatch(name))}
        count = config.get("num_hidden_layers", max(found, default=0)) if found else 0
        yield from (f"{prefix}layers.{index}" for index in range(count) if index not in found)
    experts: dict[str, set[int]] = {}
    for match in filter(None, map(_EXPERT.fullmatch, shapes)):
        experts.setdefault(match[1], set()).add(int(match[2]))
    for name, found in experts.items():
        count = next((config[key] for key in _EXPERT_COUNTS if type(config.get(key)) is int), max(found))
        yield from (f"{name}.{index}" for index in range(count) if index not in found)


def faults(shapes: Shapes, described: Description) -> list[str]:
    """Return a clause for each sign."""
    config = _text_config(described)
    rows = _known_rows(shapes, config)
    found = [f"{name} has {shapes[name][0]} of its {n} rows" for name, n in rows.items() if shapes[name][0] < n][:2]
    if absent := list(_absent(shapes, config)):
        found.append(f"nothing is saved of {some(absent, 3)}")
    # An index can list a tied head, which is not saved.
    unsaved = [name for name in described.names if name not in shapes and not name.endswith("lm_head.weight")]
    return found + [f"no shard has {some(unsaved, 3)}, which {described.index} lists"] * bool(unsaved)


def doubts(
    url: str, shapes: Shapes, described: Description, cut_by_all: Sequence[str], gaps: Sequence[str]
) -> list[str]:
    """Return a warning of what could not be checked. `cut_by_all` are the tensors of which every rank has a piece."""
    config = _text_config(described)
    unchecked = []
    if _known_rows(shapes, config).keys().isdisjoint(cut_by_all):
        unchecked.append("that no tensor ends early, because no tensor of a known size is cut among all ranks")
    if not described.names:
        unchecked.append("that no tensor is absent altogether, because no index lists their names")
    if not unchecked:
        return []
    gap = f" It has no file of {some(gaps)}, which is right only if those ranks had nothing to write." if gaps else ""
    remedy = "" if config else " With the model's config.json in that folder, more is checked."
    return [
        f"The shards in {url} do not record how many ranks wrote them. Their pieces fit together, but it could not "
        f"be checked {', or '.join(unchecked)}.{gap}{remedy}"
    ]
