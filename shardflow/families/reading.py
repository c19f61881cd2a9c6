"""Reads a checkpoint as a model of a family. Every tensor is placed or knowingly dropped, and no part is missing."""

import re
from collections.abc import Mapping
from typing import Any

from shardflow.checkpoint.model import Checkpoint, Role, Tensor
from shardflow.checkpoint.pieces import swapped
from shardflow.checkpoint.tiling import Shape
from shardflow.errors import CheckpointError, UsageError
from shardflow.families.config import (
    Evidence,
    UnknownFieldsError,
    add_implied,
    check_model_type,
    resolve_fields,
    typed_as,
    whole_config,
)
from shardflow.families.expressions import UNKNOWN, evaluate, evaluate_size
from shardflow.families.family import TIED, VOCABULARY, Family, Indices, Part, every_index, filled, indexed_by
from shardflow.families.matching import Hit, Match, folded, match_names
from shardflow.families.model import Model, Sizes, stored_tensors
from shardflow.families.signs import refuse_adapter
from shardflow.families.values import Values
from shardflow.transforms.arrangement import Arrangement
from shardflow.transforms.selection import all_names

_NUMBER = re.compile(r"\.(\d+)(?=\.)")
_UNUSED = "transformers computes or does not use it"


def read_model(
    checkpoint: Checkpoint, family: Family, evidence: Evidence, values: Values, notes: list[str], warnings: list[str]
) -> Model:
    """Recognise the checkpoint's naming, work out config.json, and check every shape against it."""
    check_model_type(family, evidence)
    url, state = checkpoint.url, checkpoint.state_dict()
    tensors = {name: state[stored] for name, stored in all_names(checkpoint).items()}
    scope = evidence.scope() | {"tp": checkpoint.topology.tp}
    match = best_match(family, tensors, scope)
    _refuse_unknown(family, match, url, scope)
    optimizer = _match_optimizer(checkpoint, match, scope)
    if optimizer:
        _refuse_unknown(family, optimizer, url, scope)

    scope |= _measurements(match, tensors)
    add_implied(family, scope)
    tied = _is_tied(checkpoint, family, match, evidence, values, scope, notes)
    _refuse_missing(family, match, url, scope, tied)  # The fields' formulas need the tensors.
    try:
        fields = resolve_fields(family, match.naming, evidence, scope, warnings)
    except UnknownFieldsError:  # Nobody should be asked for the fields of a family that does not fit.
        _refuse_missing(family, match, url, scope, tied)
        raise
    scope[VOCABULARY] = _vocabulary_size(family, checkpoint, match, evidence, notes, warnings)
    add_implied(family, scope)
    _refuse_missing(family, match, url, scope, tied)  # The fields decide which biases there are.

    sizes = Sizes(_shapes(family, match.counts, scope, tied), match.counts, scope)
    weights = _arrangements(family, match, sizes, url, tied)
    states = _arrangements(family, optimizer, sizes, url, tied) if optimizer else weights
    if match.naming is not family.hub and match.naming is not family.in_memory:
        notes.append(f"The tensors are read in {match.naming.framework}'s layout.")
    dropped = _dropped(match, notes, warnings)
    trained = values.check_zeros({name: tensors[name] for name in match.zeros}, family.model_type, notes, warnings)
    lost = {name: reason for name, reason in match.dropped.items() if reason}
    lost |= dict.fromkeys(trained, f"transformers' {family.model_type} has no expert bias")
    dropped |= dict.fromkeys(match.zeros, "it is all zeros") | lost
    if tied and (head := match.hits.get(family.head)) and head.tensor is not match.hits[family.embedding].tensor:
        dropped[head.tensor.name] = "it is a copy of the embedding, to which the config ties it"
    fields |= {VOCABULARY: scope[VOCABULARY], TIED: tied}
    config = whole_config(family, match.naming, evidence, fields, warnings)
    return Model(checkpoint, family, match.naming, config, sizes, weights, states, dropped, lost)


def best_match(family: Family, tensors: Mapping[str, Tensor], scope: Mapping[str, Any]) -> Match:
    """Match the names with the first of the family's namings that leaves the fewest unknown."""
    few = without_further_experts(tensors)
    matches = []
    for naming in family.every_naming:
        matches.append(match_names(naming, few, "weights", scope))
        if not matches[-1].unknown:
            break
    match = min(matches, key=lambda match: len(match.unknown))
    return match if len(few) == len(tensors) else match_names(match.naming, tensors, "weights", scope)


def without_further_experts(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The first expert of each layer shows the naming as well as hundreds do."""
    return {name: tensor for name, tensor in tensors.items() if not re.search(r"\.experts\.[1-9]", name)}


def _dropped(match: Match, notes: list[str], warnings: list[str]) -> dict[str, str]:
    for reason in dict.fromkeys(match.dropped.values()):
        names = folded(name for name, why in match.dropped.items() if why == reason)
        if reason:
            warnings.append(f"Left out, since {reason}: {names}.")
        else:
            notes.append(f"Left out, since transformers computes or does not use them: {names}.")
    return {name: reason or _UNUSED for name, reason in match.dropped.items()}


def _match_optimizer(checkpoint: Checkpoint, weights: Match, scope: Mapping[str, Any]) -> Match | None:
    """Match the names of the optimizer's states. Return None if the naming stores them like their weights."""
    if not any(rule.role for rule in weights.naming.rules):
        return None
    trained = {name for group in checkpoint.groups for name in group.names}
    tensors = {name: tensor for name, tensor in checkpoint.state_dict().items() if name in trained}
    tensors |= {tensor.name: tensor for tensor in checkpoint.with_role(Role.STATE)}
    if stateless := trained - tensors.keys():
        raise CheckpointError(f"{checkpoint.url} has neither weights nor optimizer state for {folded(stateless)}.")
    tensors |= {alias: tensors[name] for alias, name in checkpoint.aliases.items() if name in tensors}
    return match_names(weights.naming, tensors, "optimizer", scope, weights.first_layer)


def _measurements(match: Match, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    """What formulas can ask about the tensors. A dropped tensor is known by the last word of its name."""
    hits, layers = dict(match.hits), dict[str, set[int]]()
    for part, hit in match.hits.items():  # A part without its numbers is that of the first layer that has one.
        if number := _NUMBER.search(part):
            hits.setdefault(bare := _NUMBER.sub("", part), hit)
            layers.setdefault(bare, set()).add(int(number[1]))
    shapes = {name.rpartition(".")[2]: tensors[name].shape for name in match.dropped}
    return {
        "layers": match.counts["layer"],
        "blocks": match.counts["layer"],  # What mapping files call the layers.
        "experts": match.counts["expert"],
        "shape": lambda part: _inner_shape(hits[part]) if part in hits else shapes.get(part, UNKNOWN),
        "has": lambda part: part in hits,
        "fused": lambda part: part in hits and hits[part].rule.is_fused,
        "layers_with": lambda part: sorted(layers.get(part, ())),
    }


def _inner_shape(hit: Hit) -> Shape:
    shape = hit.tensor.shape[len(hit.rule.stacked) :]
    return swapped(shape) if hit.rule.is_transposed and len(shape) > 1 else shape


def _hub_names(family: Family, match: Match, scope: Mapping[str, Any]) -> dict[str, str]:
    """The name that transformers has for each part. Messages use these, since users know them."""
    tensors = list(stored_tensors(family.hub, "weights", match.counts, scope))
    return {part: tensor.name for tensor in reversed(tensors) for part in tensor.parts}


def _refuse_unknown(family: Family, match: Match, url: str, scope: Mapping[str, Any]) -> None:
    kind = family.config["model_type"]
    refuse_adapter(url, match.unknown)
    if match.unknown:
        nearest = (
            f"Its names are nearest to {match.naming.framework}'s." if match.hits else "None of its names is known."
        )
        frameworks = ", ".join(naming.framework for naming in family.namings)
        raise CheckpointError(
            f"{url} has tensors for which transformers' {kind} has no place: {folded(match.unknown)}.\n"
            f"{nearest} --hf reads {kind} as saved by {frameworks} or {family.hub.framework}.\n"
            "Check the family. Remove a prefix with --rename, leave out what the model does not need with --exclude, "
            "or give --hf a mapping file."
        )
    if match.clashes:
        names = _hub_names(family, match, scope)
        lines = (f"Both {one} and {other} would be {names.get(part, part)}." for one, other, part in match.clashes)
        raise CheckpointError("\n".join([*list(dict.fromkeys(lines))[:10], "Leave one of each out with --exclude."]))


def _is_tied(
    checkpoint: Checkpoint,
    family: Family,
    match: Match,
    evidence: Evidence,
    values: Values,
    scope: Mapping[str, Any],
    notes: list[str],
) -> bool:
    said = [evidence.stated(TIED), match.naming.tied and evaluate(match.naming.tied, scope)]
    head, embedding = match.hits.get(family.head), match.hits.get(family.embedding)
    if head is None:
        return False not in said
    if embedding and head.tensor is embedding.tensor:
        return True
    if True in said:
        # Of the first release's namings, only the hub's lists a tied head, and its results keep their bytes.
        compares = not family.keeps_stored_head or (match.naming in family.namings and match.naming.lists_tied_head)
        if compares and embedding and values.is_copy(checkpoint, head.tensor, embedding.tensor):
            return True
        name = _hub_names(family, match, scope)[family.head]
        notes.append(f"{name} is stored by itself, so config.json does not tie it to the embedding.")
    return False


def model_parts(family: Family, counts: Indices, scope: Mapping[str, Any], tied: bool) -> dict[str, Part]:
    """Each part that this model has. A tied head is not one."""
    parts: dict[str, Part] = {}
    for part in family.parts:
        if evaluate(part.when, scope) and not (tied and part.template == family.head):
            layers = range(max(counts["layer"], 1))
            has = [not part.in_layer or evaluate(part.in_layer, {**scope, "i": i}) for i in layers]
            places = every_index(indexed_by(part.template), counts)
            parts |= {filled(part.template, indices): part for indices in places if has[indices.get("layer", 0)]}
    return parts


def _shapes(family: Family, counts: Indices, scope: Mapping[str, Any], tied: bool) -> dict[str, Shape]:
    parts = model_parts(family, counts, scope, tied)
    formulas = dict.fromkeys(formula for part in parts.values() for formula in part.shape)
    sizes = {formula: evaluate_size(formula, scope) for formula in formulas}
    return {name: tuple(sizes[formula] for formula in part.shape) for name, part in parts.items()}


def _refuse_missing(family: Family, match: Match, url: str, scope: Mapping[str, Any], tied: bool) -> None:
    if absent := [part for part in model_parts(family, match.counts, scope, tied) if part not in match.hits]:
        names = _hub_names(family, match, scope)
        missing = folded({names.get(part, part) for part in absent})
        raise CheckpointError(
            f"{url} has nothing for these tensors of transformers' {family.config['model_type']}: {missing}.\n"
            f"It is read in {match.naming.framework}'s layout. It is another architecture, or a filter left them out, "
            "or they were frozen and never stored."
        )


def _vocabulary_size(
    family: Family,
    model: Checkpoint,
    match: Match,
    evidence: Evidence,
    notes: list[str],
    warnings: list[str],
) -> int:
    tensors = [match.hits[part].tensor for part in (family.embedding, family.head) if part in match.hits]
    rows = min(tensor.shape[0] if tensor.shape else 0 for tensor in tensors)
    real = min((model.unpadded_rows[t.name] for t in tensors if t.name in model.unpadded_rows), default=None)
    written = evidence.stated(VOCABULARY)
    if match.naming.carries_config and real and evidence.run.args.get(VOCABULARY) == real:
        written = evidence.given.get(VOCABULARY)  # The run's own size, or --vocab-size, outranks a config beside it.
    stated = typed_as(written, "int")
    if written is not None and stated is None:
        raise UsageError(f"{VOCABULARY} must be a whole number above 0, not {written!r}.")
    size: int = stated or real or rows
    if not (real or 1) <= size <= rows:
        has = f"{real:,} tokens, padded to {rows:,} rows" if real else f"{rows:,} rows"
        raise CheckpointError(f"The config gives a {VOCABULARY} of {size:,}, but {tensors[0].name} has {has}.")
    if size < rows and real:
        notes.append(f"Vocabulary padding is removed: {size:,} of {rows:,} rows remain.")
    elif size < rows:
        warnings.append(
            f"The last {rows - size:,} of the vocabulary's {rows:,} rows are taken for padding, and removed."
        )
    elif stated is None and real is None and evidence.run.args.get("padded_vocab_size") == rows:
        notes.append(
            f"The checkpoint does not say how many of its {rows:,} vocabulary rows are padding, so all are kept. "
            f"{VOCABULARY} in --model-config removes the rest."
        )
    return size


def _arrangements(family: Family, match: Match, sizes: Sizes, url: str, tied: bool) -> list[tuple[str, Arrangement]]:
    """How each matched tensor holds its parts, under the name that its data has."""
    result = []
    problems: dict[str, list[str]] = {}
    hits = {hit.name: hit for part, hit in match.hits.items() if not (tied and part == family.head)}
    for hit in hits.values():
        if any(part not in sizes.shapes for part in hit.rule.parts_at(hit.indices, hit.stacked)):
            problems.setdefault("has no place in it", []).append(hit.name)
            continue
        arrangement, shape = sizes.arrange(hit.rule, hit.indices, hit.tensor.shape), hit.tensor.shape
        if shape != arrangement.shape:
            problems.setdefault(f"has shape {list(shape)}, not {list(arrangement.shape)}", []).append(hit.name)
        elif problem := arrangement.problem():
            problems.setdefault(problem, []).append(hit.name)
        result.append((hit.tensor.name, arrangement))
    if problems:
        lines = [f"  {folded(names)} {problem}" for problem, names in problems.items()]
        raise CheckpointError("\n".join([f"{url} does not fit transformers' {family.config['model_type']}:", *lines]))
    return result
