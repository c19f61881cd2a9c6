"""Works out transformers' config.json from the config that a torchtitan job dumps with --debug.save_config_file."""

import contextlib
import posixpath
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from shardflow.errors import CheckpointError, StorageError, UnsupportedError
from shardflow.storage.base import Store
from shardflow.text import MIB, json_object, some

Config = dict[str, Any]
#: torchtitan's names of its models, each with transformers' type and class. Experiments put a prefix before a name.
_MODELS = {
    "llama3": ("llama", "Llama"),
    "qwen3": ("qwen3", "Qwen3"),
    "deepseek_v3": ("deepseek_v3", "DeepseekV3"),
    "gpt_oss": ("gpt_oss", "GptOss"),
}
_REMEDY = "Give --model-config the model's config.json."
_MAX_BYTES = 16 * MIB
_MAX_FILES = 32


class Dump(NamedTuple):
    url: str
    config: Config


class _UnknownModelError(CheckpointError):
    """The dump does not describe one of torchtitan 0.3's own models."""


def is_job_config(data: Mapping[str, Any]) -> bool:
    """torchtitan 0.2 has `model` where 0.3 has `model_spec`."""
    spec = data.get("model_spec") or data.get("model")
    return isinstance(spec, dict) and "flavor" in spec


def find_job_config(root: Store) -> Dump | None:
    """Look in the checkpoint's folder, and above a `step-N` up to the job's folder. The user chose the file's name."""
    folder: Store | None = root
    for _ in range(3 if re.fullmatch(r"step-[0-9]+", posixpath.basename(root.root)) else 1):
        dumps = list(_dumps_in(folder)) if folder else []
        if any(dump.config != dumps[0].config for dump in dumps):
            raise CheckpointError(
                f"These configs of torchtitan jobs describe different models: {some(dump.url for dump in dumps)}.\n"
                f"Move away those that are not of the job that saved {root.url()}."
            )
        if dumps:
            return dumps[0]
        folder = folder and folder.parent()
    return None


def _dumps_in(folder: Store) -> Iterator[Dump]:
    with contextlib.suppress(StorageError):  # Access may be granted for the checkpoint alone.
        files = [file for name, file in sorted(folder.list_folder().files.items()) if name.endswith(".json")]
        for file in [file for file in files if file.size <= _MAX_BYTES][:_MAX_FILES]:
            if is_job_config(data := json_object(folder.read(file, 0, file.size))):
                with contextlib.suppress(_UnknownModelError):
                    yield Dump(folder.url(file.path), transformers_config(data, folder.url(file.path)))


def transformers_config(dump: Mapping[str, Any], url: str) -> Config:
    """Sizes that the tensors show are given too, so that a dump of another model is found out."""
    spec = dump.get("model_spec") or dump["model"]
    name = re.split("[./]", str(spec.get("name")))[-1]
    if name not in _MODELS or "model" not in spec:
        known = f"shardflow knows its {', '.join(_MODELS)}" if name not in _MODELS else "not its settings"
        raise _UnknownModelError(f"{url} names torchtitan's {name} {spec['flavor']}, but {known}.\n{_REMEDY}")
    try:
        return _config(name, spec["model"])
    except (KeyError, TypeError, IndexError) as error:
        problem = f"{url} does not describe its model as torchtitan 0.3 does ({type(error).__name__}: {error})."
        raise _UnknownModelError(f"{problem}\n{_REMEDY}") from error
    except UnsupportedError as error:
        raise UnsupportedError(f"transformers has no model that computes what {url} describes: {error}") from error


def _config(name: str, model: Config) -> Config:
    layers, (model_type, class_name) = model["layers"], _MODELS[name]
    attention, experts = [layer["attention"] for layer in layers], [layer["moe"] for layer in layers if layer["moe"]]
    rope = _only("rope", (one["rope"] for one in attention))
    norms = [model["norm"], *(layer[key] for layer in layers for key in ("attention_norm", "ffn_norm"))]
    norms += [one["qk_norm"] for one in attention if one.get("qk_norm")]
    if name == "qwen3" and experts:
        model_type, class_name = "qwen3_moe", "Qwen3Moe"
    config = {
        "model_type": model_type,
        "architectures": [f"{class_name}ForCausalLM"],
        "hidden_size": model["dim"],
        "vocab_size": model["vocab_size"],
        "num_hidden_layers": len(layers),
        "num_attention_heads": _only("n_heads", (one["n_heads"] for one in attention)),
        "rms_norm_eps": _only("eps", (norm["eps"] for norm in norms)),
        "tie_word_embeddings": bool(model.get("enable_weight_tying")),
        "max_position_embeddings": rope["max_seq_len"],
        "rope_parameters": {"rope_theta": rope["theta"]} | _rope_scaling(name, rope, attention),
    }
    if name != "deepseek_v3":
        config["num_key_value_heads"] = _only("n_kv_heads", (one["n_kv_heads"] or one["n_heads"] for one in attention))
    if name == "gpt_oss":
        windows = [one["sliding_window_size"] for one in attention]
        config["sliding_window"] = _only("sliding_window_size", filter(None, windows)) or rope["max_seq_len"]
        config["layer_types"] = ["sliding_attention" if window else "full_attention" for window in windows]
        limits = (one["routed_experts"]["inner_experts"]["swiglu_limit"] for one in experts)
        config["swiglu_limit"] = _only("swiglu_limit", limits)
    return config | _routing(name, [one["router"] for one in experts]) if experts else config


def _only(key: str, values: Iterable[Any]) -> Any:
    first, *others = list(values) or [None]
    if any(other != first for other in others):
        raise UnsupportedError(f"its layers differ in {key}.")
    return first


def _rope_scaling(name: str, rope: Config, attention: list[Config]) -> Config:
    if rope["scaling"] == "llama":
        same = ("low_freq_factor", "high_freq_factor", "original_max_position_embeddings")
        return {"rope_type": "llama3", "factor": float(rope["scaling_factor"])} | {key: rope[key] for key in same}
    if rope["scaling"] == "none" or rope["rope_factor"] <= 1:
        return {"rope_type": "default"}
    if rope["scaling"] != "yarn":
        raise UnsupportedError(f"its rotary positions are scaled by {rope['scaling']}.")
    yarn = {
        "rope_type": "yarn",
        "factor": float(rope["rope_factor"]),
        "original_max_position_embeddings": rope["original_seq_len"],
        **{key: rope[key] for key in ("beta_fast", "beta_slow", "truncate")},
    }
    if name == "deepseek_v3" and (mscale := _only("mscale", (one["mscale"] for one in attention))):
        return yarn | {"mscale": mscale, "mscale_all_dim": mscale}
    # transformers sharpens attention under YaRN by default. Of torchtitan's other models, only gpt-oss does.
    return yarn if name == "gpt_oss" else yarn | {"attention_factor": 1.0}


def _routing(name: str, routers: list[Config]) -> Config:
    keys = ("top_k", "score_func", "route_norm", "route_scale", "num_expert_groups", "num_limited_groups")
    router = {key: _only(key, (one[key] for one in routers)) for key in keys}
    config = {"num_experts_per_tok": router["top_k"], "norm_topk_prob": router["route_norm"]}
    fixed: Config = {"score_func": "softmax", "route_scale": 1, "num_expert_groups": None}
    if name == "deepseek_v3":
        groups, fixed = router["num_expert_groups"], {"score_func": "sigmoid"}
        config["n_group"], config["topk_group"] = (groups, router["num_limited_groups"]) if groups else (1, 1)
        config["routed_scaling_factor"] = router["route_scale"]
    elif name == "gpt_oss":
        fixed["route_norm"] = True
        del config["norm_topk_prob"]
    if other := [f"{key} is {router[key]}, not {value}" for key, value in fixed.items() if router[key] != value]:
        raise UnsupportedError(f"its router's {'; '.join(other)}. Export it without --hf.")
    return config
