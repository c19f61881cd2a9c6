"""How `--hf auto` picks a family: by the model type that a config names, or else by what fits the checkpoint."""

import dataclasses
import re

from shardflow.checkpoint.model import Checkpoint
from shardflow.errors import CheckpointError
from shardflow.families.config import Evidence, UnknownFieldsError
from shardflow.families.family import Family
from shardflow.families.loading import family_files, load_family
from shardflow.families.reading import best_match, read_model, without_further_experts
from shardflow.families.signs import refuse_adapter, sign_in
from shardflow.families.values import Values
from shardflow.transforms.selection import all_names

#: The heads of classifiers, reward models and critics. A family is a causal language model, and has none.
_TASK_HEAD = re.compile(r"(^|\.)(score|classifier|qa_outputs|v_head)\.")


def choose_family(checkpoint: Checkpoint, evidence: Evidence, values: Values, notes: list[str]) -> Family | None:
    """Return None for a model whose config names a model type or a class that no family has."""
    model_type, names = evidence.stated("model_type"), all_names(checkpoint)
    if model_type is None:
        return _only_fit(checkpoint, evidence, values, notes)
    for name, file in family_files().items():
        if file.config["model_type"] == model_type:
            is_other_class = evidence.stated("architectures") not in (None, file.config["architectures"])
            is_other_class = is_other_class or any(map(_TASK_HEAD.search, names))
            return None if is_other_class and not sign_in(names) else _built_in(name)
    return None


def _built_in(name: str) -> Family:
    return dataclasses.replace(load_family(name, {}), keeps_stored_head=False)


def _only_fit(checkpoint: Checkpoint, evidence: Evidence, values: Values, notes: list[str]) -> Family:
    state = checkpoint.state_dict()
    tensors = without_further_experts({name: state[stored] for name, stored in all_names(checkpoint).items()})
    refuse_adapter(checkpoint.url, tensors)
    families = {name: _built_in(name) for name in family_files()}
    scope = evidence.scope() | {"tp": checkpoint.topology.tp}
    by_names = [name for name, family in families.items() if not best_match(family, tensors, scope).unknown]
    if len(by_names) == 1:  # Reading it says best what else is wrong.
        fitting, misfits = by_names, {}
    else:
        misfits = {name: why for name in by_names if (why := _misfit(checkpoint, families[name], evidence, values))}
        fitting = [name for name in by_names if name not in misfits]
    chosen = [name for name in fitting if not set(families[name].yields_to) & set(fitting)]
    if len(chosen) == 1:
        others = [name for name in fitting if name not in chosen]
        also = f" {' and '.join(others)} fits too, and computes the same." if others else ""
        notes.append(f"No config names the model, and its tensors and settings fit {chosen[0]}.{also}")
        return families[chosen[0]]
    remedy = "Give --model-config the model's config.json, or name the family with --hf."
    if chosen:
        raise CheckpointError(f"{checkpoint.url} fits several families: {', '.join(chosen)}.\n{remedy}")
    reasons = [f"As {name}: {why}" for name, why in misfits.items()]
    raise CheckpointError(
        "\n".join([f"No config.json lies beside {checkpoint.url}, and it fits none of the families.", *reasons, remedy])
    )


def _misfit(checkpoint: Checkpoint, family: Family, evidence: Evidence, values: Values) -> CheckpointError | None:
    try:
        read_model(checkpoint, family, evidence, values._replace(drop_expert_bias=True), [], [])
    except UnknownFieldsError:
        return None
    except CheckpointError as error:
        return error
    return None
