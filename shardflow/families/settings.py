"""What a run recorded about its model, and what the user says about it."""

import posixpath
from dataclasses import dataclass
from typing import Any

from shardflow.checkpoint.model import Checkpoint
from shardflow.errors import CheckpointError
from shardflow.families.job_config import find_job_config
from shardflow.families.signs import sign_in
from shardflow.storage.base import Store
from shardflow.text import decode_text, json_object


@dataclass
class Recorded:
    #: Megatron's `args`, or NeoX's over its config files.
    args: dict[str, Any]
    has_configs: bool
    #: The config.json of transformers that lies beside the checkpoint.
    config: dict[str, Any]
    #: The address of torchtitan's dumped config, if `config` was worked out from that.
    dump: str = ""


def recorded(checkpoint: Checkpoint, root: Store) -> Recorded:
    import yaml  # An export without --hf needs only `config_beside`.

    args: dict[str, Any] = {}
    configs = [
        file
        for file in checkpoint.side_files
        if posixpath.basename(posixpath.dirname(file.path)) == "configs"
        and file.path.endswith((".yml", ".yaml", ".json"))
    ]
    for file in configs:
        try:  # As NeoX reads them, so a repeated key has its last value.
            content = yaml.safe_load(decode_text(root.read(file, 0, file.size)))
        except (yaml.YAMLError, ValueError, RecursionError) as error:
            raise CheckpointError(
                f"{root.url(file.path)} is not valid YAML: {' '.join(str(error).split())}\n"
                "Mend it, or move it away and give its settings with --model-config."
            ) from error
        args |= with_underscores(content) if isinstance(content, dict) else {}
    args |= checkpoint.architecture
    config, sign = config_beside(checkpoint, root), sign_in(checkpoint.state_dict())
    if sign and sign.naming == "torchtitan" and (dump := find_job_config(root)):
        return Recorded(args, bool(configs), config | dump.config, dump.url)
    return Recorded(args, bool(configs), config)


def config_beside(checkpoint: Checkpoint, root: Store) -> dict[str, Any]:
    """transformers' config.json, from beside the checkpoint or from the settings that shardflow wrote into it."""
    deeper = (file for file in checkpoint.side_files if file.path.endswith("/huggingface/config.json"))
    if file := checkpoint.side_file("config.json") or next(deeper, None):
        return json_object(root.read(file, 0, file.size))
    written = checkpoint.architecture.get("hf_config")
    return json_object(written.encode()) if isinstance(written, str) else {}


def with_underscores(settings: dict[Any, Any]) -> dict[str, Any]:
    return {str(key).strip().replace("-", "_"): value for key, value in settings.items()}


def with_flat_rope(config: dict[str, Any]) -> dict[str, Any]:
    """transformers 5 nests the rotary settings, and would prefer those to the flat ones that every release reads."""
    flat = dict(config)
    for key in ("rope_parameters", "rope_scaling"):
        if isinstance(nested := flat.pop(key, None), dict):
            rest = dict(nested)
            flat |= {name: rest.pop(name) for name in ("rope_theta", "partial_rotary_factor") if name in rest}
            if rest.get("rope_type", rest.get("type", "default")) != "default":
                flat["rope_scaling"] = rest
    return flat
