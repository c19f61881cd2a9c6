"""Turns the names that any transformers model has in memory into those that `save_pretrained` writes, and back.

The rules are in configs/namings/shared/model_types.yaml. They need no family, so they check no shape against a config.
"""

import functools
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from shardflow.checkpoint.model import Checkpoint, Tensor
from shardflow.errors import CheckpointError, UnsupportedError
from shardflow.families.presets import preset
from shardflow.families.signs import refuse_adapter, sign_in, unwrapped
from shardflow.text import some
from shardflow.transforms.arrangement import Arrangement, origins
from shardflow.transforms.renaming import renamed
from shardflow.transforms.selection import all_names
from shardflow.transforms.steps import Split, Unstack

#: The names of Megatron-DeepSpeed, of pipelines, and of a module that holds the model as its attribute `model`.
_FOREIGN = re.compile(r"language_model\.embedding\.word_|(sequential\.)?\d+\.|tied_modules\.|model\.model\.")
_FUSED = re.compile(r"(.+\.experts)\.(gate_up_proj|down_proj)")
_HEAD = re.compile(r"(.+\.)?(lm_head|embed_out)\.weight")
_Pairs = tuple[tuple[str, str], ...]


class Rules(NamedTuple):
    """Each pair has the form in memory, and then the hub's."""

    #: What the hub calls an expert's gate, up and down projections, if it stores the experts one by one.
    experts: tuple[str, ...] = ()
    #: Replaced within those names that contain `scope`.
    inside: _Pairs = ()
    scope: str = ""
    prefixes: _Pairs = ()

    def to_hub(self, name: str) -> str:
        for held, saved in self.inside if self.scope in name else ():
            name = name.replace(held, saved)
        return next((saved + name[len(held) :] for held, saved in self.prefixes if name.startswith(held)), name)

    def to_memory(self, name: str) -> str:
        if not name.startswith(tuple(held for held, _ in self.prefixes)):
            name = next((held + name[len(saved) :] for held, saved in self.prefixes if name.startswith(saved)), name)
        for held, saved in reversed(self.inside) if self.scope in name else ():
            name = name.replace(saved, held)
        # transformers 4 had one more level in CLIP's and SigLIP's towers, and most of the hub's files still have it.
        return name.replace("_tower.vision_model.", "_tower.") if self.prefixes else name


@functools.cache
def _table() -> dict[str, Any]:
    table: dict[str, Any] = preset("namings/shared", "model_types").data
    return table


def covered() -> dict[str, Rules]:
    return {
        model_type: Rules(
            tuple(group.get("experts", ())),
            tuple(group.get("inside", {}).items()),
            prefixes=tuple(group.get("prefixes", {}).items()),
        )
        for group in _table()["covered"]
        for model_type in group["model_types"]
    }


def _inner_types(config: Mapping[str, Any]) -> Iterator[str]:
    for value in config.values():
        if isinstance(value, dict):
            yield from [value["model_type"]] if isinstance(value.get("model_type"), str) else []
            yield from _inner_types(value)


def rules_for(config: Mapping[str, Any]) -> Rules | None:
    """Return None if transformers has rules for this model, or for a model inside it, that are not covered."""
    known, model_type = covered(), str(config.get("model_type"))
    if "AutoModelForCausalLM" in (config.get("auto_map") or ()) and model_type not in known:
        return Rules()  # transformers converts nothing for a model that brings its own code.
    rules, inner = known.get(model_type, Rules()), list(_inner_types(config))
    if {model_type, *inner} & set(_table()["not_covered"]):
        return None
    for one in (known[name] for name in inner if name in known and known[name] != rules):
        if (one.prefixes and not rules.prefixes) or len({rules.experts, one.experts} - {()}) > 1:
            return None
        rules = rules._replace(experts=rules.experts or one.experts)
        if one.inside:
            rules = rules._replace(inside=one.inside, scope="language_model.")
    return rules


def differing_names(checkpoint: Checkpoint, config: Mapping[str, Any]) -> list[str]:
    """The checkpoint's names that `save_pretrained` would not write, as far as the rules are covered."""
    rules = rules_for(config) or Rules()
    return [n for n in all_names(checkpoint) if rules.to_hub(n) != n or (rules.experts and _FUSED.fullmatch(n))]


def as_saved(checkpoint: Checkpoint, config: Mapping[str, Any]) -> Checkpoint:
    """The checkpoint under the hub's names. Like `save_pretrained`, it leaves out a tied head."""
    rules = _checked_rules(checkpoint, config)
    sources, targets = [], dict[str, Arrangement]()
    for name, tensor in checkpoint.state_dict().items():
        bare = unwrapped(name)
        fused = _FUSED.fullmatch(bare) if rules.experts else None
        source = _unfused(tensor, fused[1], fused[2], rules) if fused else Arrangement(tensor.shape, bare)
        sources.append((name, source))
        for leaf in (node for node, _ in source.walk() if node.step is None):
            _add(targets, rules.to_hub(leaf.part), leaf)
    aliases = {rules.to_hub(unwrapped(a)): rules.to_hub(unwrapped(name)) for a, name in checkpoint.aliases.items()}
    says_untied = False in (one.get("tie_word_embeddings") for one in (config, config.get("text_config") or {}))
    aliases = {alias: name for alias, name in aliases.items() if says_untied or not _HEAD.fullmatch(alias)}
    return renamed(checkpoint, origins(sources, targets), aliases)


def as_held(checkpoint: Checkpoint, config: Mapping[str, Any]) -> Checkpoint:
    """The checkpoint under the names that the model has in memory."""
    rules = _checked_rules(checkpoint, config)
    if config["model_type"] in _table()["transposed_on_load"] and not checkpoint.groups:
        raise _not_covered(checkpoint, config)
    single = re.compile(rf"(.+\.experts)\.\d+\.({'|'.join(rules.experts)})\.weight")
    state = checkpoint.state_dict()
    leaves = {name: Arrangement(tensor.shape, rules.to_memory(unwrapped(name))) for name, tensor in state.items()}
    by_part = {leaf.part: leaf for leaf in leaves.values()}
    targets: dict[str, Arrangement] = {}
    for leaf in leaves.values():
        if not (expert := single.fullmatch(leaf.part)):
            _add(targets, leaf.part, leaf)
        elif f"{expert[1]}.down_proj" not in targets:
            targets |= _fused(checkpoint.url, expert[1], by_part, rules)
    aliases = {rules.to_memory(unwrapped(alias)): leaves[name].part for alias, name in checkpoint.aliases.items()}
    result = renamed(checkpoint, origins(list(leaves.items()), targets), aliases)
    if checkpoint.module.keys() >= state.keys() and targets.keys() == set(map(unwrapped, state)):
        # The names are the model's own already, so their order still tells a job that loads by position.
        entries = result.entries()
        result.module = {name: entries[name] for name in map(unwrapped, checkpoint.entries()) if name in entries}
        result.has_model_order, result.order_given = checkpoint.has_model_order, checkpoint.order_given
    return result


def _checked_rules(checkpoint: Checkpoint, config: Mapping[str, Any]) -> Rules:
    names, model_type = all_names(checkpoint), config["model_type"]
    refuse_adapter(checkpoint.url, names)
    sign, foreign = sign_in(names), [name for name in names if _FOREIGN.match(unwrapped(name))]
    if sign and not any(unwrapped(name).startswith("model.") for name in names):
        raise UnsupportedError(
            f"{checkpoint.url} has {sign.layout}, and no family describes {model_type} in it. {sign.reason}\n"
            "Give --hf a family file."
        )
    if foreign:
        raise CheckpointError(
            f"{checkpoint.url} does not have the names of transformers' {model_type}: {some(foreign, 3)}.\n"
            "Remove a prefix with --rename, or give --hf a family or a mapping file."
        )
    if (rules := rules_for(config)) is None:
        raise _not_covered(checkpoint, config)
    if rules.experts and (scales := [name for name in names if re.search(r"\.experts\..*scale", name)]):
        raise UnsupportedError(
            f"{checkpoint.url} has quantized experts ({some(scales, 2)}), which --hf cannot regroup."
        )
    return rules


def _not_covered(checkpoint: Checkpoint, config: Mapping[str, Any]) -> UnsupportedError:
    return UnsupportedError(
        f"{checkpoint.url} holds a {config['model_type']} model, whose tensors transformers converts as it saves and "
        "loads them, by rules that shardflow does not cover.\n"
        "Export it without --hf. from_pretrained loads the result, and save_pretrained then writes the hub's names."
    )


def _add(targets: dict[str, Arrangement], name: str, leaf: Arrangement) -> None:
    if name in targets:
        raise CheckpointError(f"Two tensors would both be {name}. Leave one out with --exclude.")
    targets[name] = leaf


def _unfused(tensor: Tensor, owner: str, kind: str, rules: Rules) -> Arrangement:
    names = rules.experts[2:] if kind == "down_proj" else rules.experts[:2]
    if len(tensor.shape) != 3 or tensor.shape[1] % len(names) or not tensor.numel:
        raise CheckpointError(f"{tensor.name} has shape {list(tensor.shape)}, which is not that of fused experts.")
    count, rows, columns = tensor.shape
    shape = (rows // len(names), columns)
    return _stacked([[Arrangement(shape, f"{owner}.{e}.{name}.weight") for name in names] for e in range(count)])


def _fused(url: str, owner: str, leaves: Mapping[str, Arrangement], rules: Rules) -> dict[str, Arrangement]:
    numbers = (re.match(r"\d+", name[len(owner) + 1 :]) for name in leaves if name.startswith(f"{owner}."))
    count = max(int(number[0]) for number in numbers if number) + 1
    names = [[f"{owner}.{e}.{name}.weight" for name in rules.experts] for e in range(count)]
    if missing := [name for expert in names for name in expert if name not in leaves]:
        raise CheckpointError(f"{url} has nothing for {some(missing)}, so its experts cannot be fused.")
    experts = [[leaves[name] for name in expert] for expert in names]
    return {
        f"{owner}.gate_up_proj": _stacked([expert[:2] for expert in experts]),
        f"{owner}.down_proj": _stacked([expert[2:] for expert in experts]),
    }


def _stacked(experts: list[list[Arrangement]]) -> Arrangement:
    """Each expert's matrices one below the other, and the experts along a new first axis."""
    split = Split(0, tuple(matrix.shape[0] for matrix in experts[0]))
    return Arrangement.of(Unstack(), [Arrangement.of(split, one) if one[1:] else one[0] for one in experts])
