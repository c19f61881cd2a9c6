"""The model's settings under Megatron-LM's current names, and the layers that each pipeline stage holds."""

import itertools
import posixpath
import re
from collections.abc import Mapping, Sequence
from typing import Any

from shardflow.checkpoint.training import architecture_in
from shardflow.checkpoint.values import Global
from shardflow.errors import CheckpointError
from shardflow.settings.yaml_values import YamlError, parse_yaml
from shardflow.storage.base import Entry, Store
from shardflow.text import MIB, decode_text, json_object

#: Older releases' names, and those of the config classes that Bridge, NeMo and verl save.
_RENAMED = {
    "norm_epsilon": "layernorm_epsilon",
    "apply_layernorm_1p": "layernorm_zero_centered_gamma",
    "num_moe_experts": "num_experts",
    "rope_scaling": "use_rope_scaling",
    "seq_len_interpolation_factor": "rotary_seq_len_interpolation_factor",
    "num_layers_in_first_pipeline_stage": "decoder_first_pipeline_num_layers",
    "num_layers_in_last_pipeline_stage": "decoder_last_pipeline_num_layers",
}
#: The files of Bridge, NeMo and verl, and where each keeps the model's settings.
_CONFIGS = {"run_config.yaml": "model", "model.yaml": "config", "transformer_config.json": ""}
_MAX_CONFIG_BYTES = 16 * MIB
_MAX_LAYOUT = 1 << 16


def read_architecture(root: Store, args: Any, side_files: Sequence[Entry]) -> dict[str, Any]:
    """Return the saved `args`, or without them the settings in a config file beside the checkpoint."""
    saved = architecture_in(args)
    found: dict[str, Any] = {key: value.name if isinstance(value, Global) else value for key, value in saved.items()}
    configs = [file for file in side_files if posixpath.basename(file.path) in _CONFIGS]
    if not found and configs:
        found = _from_config(root, configs[0])
    for old, new in _RENAMED.items():
        if old in found:
            found.setdefault(new, found.pop(old))
    if found.get("group_query_attention") is False and "num_attention_heads" in found:
        found["num_query_groups"] = found["num_attention_heads"]  # The saved value is an unused default.
    if type(every := found.get("window_attn_skip_freq")) is int and every > 0 and found.get("num_layers"):
        found["window_attn_skip_freq"] = [int(number % every > 0) for number in range(1, found["num_layers"] + 1)]
    return found


def _from_config(root: Store, file: Entry) -> dict[str, Any]:
    content, section = root.read(file, 0, min(file.size, _MAX_CONFIG_BYTES)), _CONFIGS[posixpath.basename(file.path)]
    try:
        document = parse_yaml(decode_text(content))[0] if section else {"": json_object(content)}
    except YamlError as error:
        raise CheckpointError(f"Cannot read {root.url(file.path)}: {error}") from None
    model = document.get(section) if isinstance(document, dict) else None
    if not isinstance(model, dict):
        raise CheckpointError(f"{root.url(file.path)} has no `{section}` section. It is damaged, or was edited.")
    if isinstance(inner := model.pop("transformer", None), dict):  # Megatron-LM's own GPTModelConfig.
        model = inner | model
    # A function or a type is saved as a mapping with its import path.
    found = {k: v.get("_target_", v) if isinstance(v, dict) and k != "rope_scaling" else v for k, v in model.items()}
    found["settings_file"] = posixpath.basename(file.path)
    if found.get("seq_length") and not found.get("max_position_embeddings"):
        found["max_position_embeddings"] = found["seq_length"]
    if "scale_factor" in found and "old_context_len" in found:  # NeMo's config for Llama 3.1.
        found |= {"rope_scaling": True, "rope_scaling_factor": found["scale_factor"]}
    if "gated_linear_unit" in found:
        found["swiglu"] = bool(found["gated_linear_unit"]) and "silu" in str(found.get("activation_func")).lower()
    if "share_embeddings_and_output_weights" in found:
        found["untie_embeddings_and_output_weights"] = not found.pop("share_embeddings_and_output_weights")
    if found.get("num_query_groups"):
        found["group_query_attention"] = found["num_query_groups"] != found.get("num_attention_heads")
    if isinstance(train := document.get("train"), dict):
        found.setdefault("global_batch_size", train.get("global_batch_size"))
    return found


def size_of(architecture: Mapping[str, Any], axis: str) -> int:
    """`axis` is `tensor`, `pipeline`, `virtual_pipeline` or `expert`."""
    return int(architecture.get(f"{axis}_model_parallel_size") or 1)


def expert_tp(architecture: Mapping[str, Any]) -> int:
    return int(architecture.get("expert_tensor_parallel_size") or size_of(architecture, "tensor"))


def padded_rows(architecture: Mapping[str, Any], rows: int, tp: int) -> int:
    """Return how many rows a job with this TP gives a vocabulary of `rows`."""
    unpadded = architecture.get("should_pad_vocab") is False and rows % tp == 0
    multiple = 1 if unpadded else int(architecture.get("make_vocab_size_divisible_by") or 128) * tp
    return rows + -rows % multiple


def stage_layers(architecture: Mapping[str, Any], layers: int) -> list[range]:
    """Return the layers of each stage. With virtual stages, chunk `c` of pipeline rank `r` is stage `c * PP + r`."""
    pp, chunks = size_of(architecture, "pipeline"), size_of(architecture, "virtual_pipeline")
    first, last = (architecture.get(f"decoder_{end}_pipeline_num_layers") for end in ("first", "last"))
    if layout := architecture.get("pipeline_model_parallel_layout"):
        counts = _layout_counts(layout)
    elif pp > 1 and (first or last):
        middle = (layers - (first or 0) - (last or 0)) // max(pp - bool(first) - bool(last), 1)
        counts = [count // chunks for count in (first or middle, *[middle] * (pp - 2), last or middle)] * chunks
    else:
        ends = [
            pp > 1 and bool(architecture.get(f"account_for_{end}_in_pipeline_split")) for end in ("embedding", "loss")
        ]
        counts = [(layers + sum(ends)) // (pp * chunks)] * (pp * chunks)
        counts[0] -= ends[0]
        counts[-1] -= ends[1]
    if sum(counts) != layers or len(counts) % pp:
        raise CheckpointError(f"its settings do not say how {layers} layers lie on {pp} pipeline ranks")
    return [range(*edges) for edges in itertools.pairwise(itertools.accumulate(counts, initial=0))]


def _layout_counts(layout: Any) -> list[int]:
    """A layout is text such as `Et*3|(tt|)*2,tL`, where `t` is a layer, or a list of names for each stage."""
    if isinstance(layout, list):
        return [stage.count("decoder") for stage in layout]
    text = str(layout).replace(",", "")
    for pattern in (r"\(([^()]*)\)\*([0-9]+)", r"(.)\*([0-9]+)"):
        text = re.sub(pattern, lambda match: match[1] * min(int(match[2]), _MAX_LAYOUT // len(match[0])), text)
    return [stage.count("t") for stage in text.split("|")]
