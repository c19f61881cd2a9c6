"""Lets `verify` and `diff` compare one model under two namings, by giving both sides the hub's names."""

from typing import TYPE_CHECKING, Any

from shardflow.checking.report import Tally
from shardflow.conversion.model_config import CONFIG
from shardflow.conversion.translation import naming_of, translated
from shardflow.errors import CheckpointError
from shardflow.families.model_types import differing_names
from shardflow.families.settings import config_beside
from shardflow.options.formats import Export
from shardflow.settings.files import Document
from shardflow.transforms.selection import all_names

if TYPE_CHECKING:
    from shardflow.checking.opening import Opened


def into_one_naming(sides: "list[Opened]", hf: str | None, tally: Tally) -> None:
    """Translate both sides' `model` if their names differ, and `hf`, their formats or their config say why."""
    if all_names(sides[0].model).keys() == all_names(sides[1].model).keys():
        return
    # A result's config is complete, also where its source needed --model-config.
    configs = (
        config_beside(one.checkpoint, one.discovered.root) for one in sorted(sides, key=lambda s: not s.is_result)
    )
    config: dict[str, Any] = next((config for config in configs if "model_type" in config), {})
    kinds = {naming_of(side.checkpoint) or "transformers" for side in sides}
    differs_from_hub = {bool(config and differing_names(side.model, config)) for side in sides}
    if not hf and len(kinds) == len(differs_from_hub) == 1:
        return
    options, given = Export(hf=hf, drop_expert_bias=True), Document(CONFIG, config) if config else None
    try:
        results = [
            translated(one.model, one.model, one.discovered.root, "hub", options, given, one.discovered.source.options)
            for one in sides
        ]
    except CheckpointError as error:
        tally.notes.append(f"The two sides are compared under their own names, since one has no others: {error}")
        return
    for side, result in zip(sides, results, strict=True):
        side.model = result.checkpoint
        for name, reason in result.lost.items():
            tally.skip([name], reason, tensor=True)
    tally.notes.append(f"Both sides were compared under the hub's names for {results[0].config['model_type']}.")
