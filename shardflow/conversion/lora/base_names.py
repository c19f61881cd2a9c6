"""Finds the base's tensor for each of an adapter's names, which are those of the model in memory.

A base's files may differ from those in three ways: by transformers' rules for the model type, by BERT's old `gamma` and
`beta`, and by the first part of a name, as in GPT-2's `h.0` for `transformer.h.0`.
"""

import re
from collections.abc import Collection, Mapping
from typing import Any

from shardflow.conversion.lora.adapter import Adapter
from shardflow.errors import CheckpointError
from shardflow.families.model_types import Rules, rules_for
from shardflow.text import some

_NUMBER = re.compile(r"(?<=\.)\d+(?=\.|$)")


class BaseNames:
    def __init__(self, adapter: Adapter, stored: Collection[str], config: Mapping[str, Any], url: str) -> None:
        self._adapter, self._url, self._rules = adapter, url, rules_for(config) or Rules()
        self._stored = {_without_gamma(self._rules.to_memory(name)): name for name in stored}
        self._stored |= {name: name for name in stored}  # An older transformers held the files' own names.
        #: The first part that only the adapter's names have, and the one that only the base's have.
        self.extra, self._lacking = self._prefixes([f"{module}.weight" for module in adapter.layers])
        self._refuse_unadapted()

    def find(self, name: str) -> str | None:
        return self._stored.get(self._lacking + name.removeprefix(self.extra)) or self._stored.get(name)

    def new(self, name: str) -> str:
        """Return what the base's files would call a tensor that they lack."""
        return self._rules.to_hub(name)

    def another_base(self, problem: str) -> CheckpointError:
        named = self._adapter.settings.base_model_name_or_path
        remedy = f"Its adapter_config.json names {named}." if named else "Give the model that it was trained on."
        return CheckpointError(f"The adapter is for another base than {self._url}: {problem}.\n{remedy}")

    def _prefixes(self, wanted: list[str]) -> tuple[str, str]:
        def missing(extra: str, lacking: str) -> list[str]:
            return [name for name in wanted if lacking + name.removeprefix(extra) not in self._stored]

        if not missing("", ""):
            return "", ""
        firsts = [sorted({name.partition(".")[0] + "." for name in names}) for names in (wanted, self._stored)]
        choices = [("", ""), *((first, "") for first in firsts[0]), *(("", first) for first in firsts[1])]
        # A head lies outside the first part, and a tied one is not stored at all.
        heads = {name for name in wanted if is_head(name)}
        lacks = {choice: [name for name in missing(*choice) if name not in heads] for choice in choices}
        fitting = [choice for choice in choices if not lacks[choice]]
        if not fitting:
            fewest = min(lacks.values(), key=len)
            raise self.another_base(f"it adapts {some(fewest, 3)}, which that model lacks")
        if len(fitting) > 1 and fitting[0] != ("", ""):
            raise self.another_base(f"its names fit under each of {some(lacking for _, lacking in fitting)}")
        return fitting[0]

    def _refuse_unadapted(self) -> None:
        """A deeper model of the same width has every tensor that the adapter names."""
        layers, settings = self._adapter.layers, self._adapter.settings
        forms = {_NUMBER.sub("0", module) for module in layers}
        weights = (name.removeprefix(self._lacking) for name in self._stored if name.endswith(".weight"))
        modules = (self.extra + name.removesuffix(".weight") for name in weights)
        if left := [m for m in modules if m not in layers and _NUMBER.sub("0", m) in forms and settings.targets(m)]:
            raise self.another_base(f"its target_modules select {some(left, 3)}, for which it has no tensors")


def is_head(name: str) -> bool:
    return f".{name}".endswith((".lm_head.weight", ".embed_out.weight"))


def _without_gamma(name: str) -> str:
    return name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")
