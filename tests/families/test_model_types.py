"""The table of model types is held against the installed transformers' `save_pretrained`."""

import re
from pathlib import Path

import pytest
import torch

from shardflow.checkpoint.model import Checkpoint, Role, Sources, Tensor
from shardflow.checkpoint.pieces import Whole
from shardflow.families.model_types import as_held, as_saved, covered, rules_for
from shardflow.families.presets import preset

TABLE = preset("namings/shared", "model_types").data
QUICK = ("qwen2_5_vl", "gemma3", "glm4_moe")
#: What these need before their default configs describe a model.
NEEDED = {
    "dots1": {"n_routed_experts": 2, "n_shared_experts": 1, "num_experts_per_tok": 1, "num_hidden_layers": 2},
    "hunyuan_v1_moe": {"head_dim": 128, "num_hidden_layers": 2},
    "aya_vision": {"vision_config": {"model_type": "siglip_vision_model", "num_hidden_layers": 1}},
    "qwen3_omni_moe": {"enable_audio_output": False},
}
#: One type is only ever a part of another.
BUILT = [name for name in covered() if name != "qwen3_omni_moe_text"]


def types_with_rules():
    """transformers lists rules by model type or by class. It never saves with a PrefixChange that it did not load."""
    import transformers
    from transformers.conversion_mapping import _build_checkpoint_conversion_mapping
    from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES, model_type_to_module_name

    rules = _build_checkpoint_conversion_mapping()
    keys = {key for key, listed in rules.items() if any(type(one).__name__ != "PrefixChange" for one in listed)}
    modules = set()
    for file in (Path(transformers.__file__).parent / "models").glob("*/modeling_*.py"):
        if keys.intersection(re.findall(r"^class (\w+)", file.read_text(), re.MULTILINE)):
            modules.add(file.parent.name)
    return {name for name in CONFIG_MAPPING_NAMES if name in keys or name == model_type_to_module_name(name) in modules}


def test_every_model_type_that_has_rules_is_covered_or_refused():
    assert types_with_rules() - covered().keys() == set(TABLE["not_covered"])


def described(tensors):
    checkpoint = Checkpoint(format="torch", url="model", sources=Sources(), native=None)
    for name, tensor in tensors.items():
        checkpoint.add(Tensor(name, Role.WEIGHT, "float32", tuple(tensor.shape), Whole(0, 0)))
    return checkpoint


def shapes(tensors):
    return {name: tuple(tensor.shape) for name, tensor in tensors.items()}


def meta_model(model_type):
    import transformers
    from transformers.models.auto import modeling_auto as auto

    config = transformers.AutoConfig.for_model(model_type, **NEEDED.get(model_type, {}))
    for one in (config, config.get_text_config()):  # Hundreds of experts would only take longer.
        for key in ("num_experts", "n_routed_experts", "num_local_experts", "moe_num_experts"):
            if type(getattr(one, key, None)) is int:
                setattr(one, key, 2)
    listed = (
        auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES,
        auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
        auto.MODEL_MAPPING_NAMES,
    )
    with torch.device("meta"):
        return getattr(transformers, next(names[model_type] for names in listed if model_type in names))(config)


@pytest.mark.parametrize(
    "model_type", [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in BUILT]
)
def test_the_names_and_shapes_are_those_of_save_pretrained(model_type):
    from transformers.core_model_loading import revert_weight_conversion

    model = meta_model(model_type)
    config, held = model.config.to_dict(), model.state_dict()
    saved = revert_weight_conversion(model, held)
    assert rules_for(config) is not None
    for source in (held, saved):
        assert shapes(as_saved(described(source), config).state_dict()) == shapes(saved)
        if model_type not in TABLE["transposed_on_load"]:
            assert shapes(as_held(described(source), config).state_dict()) == shapes(held)
