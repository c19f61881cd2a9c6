"""LoRA adapters as PEFT saves them, built from the checkpoint's own tensors.

The adapter file beside a checkpoint is never copied: under ZeRO-3 its tensors can be empty, and it may be older.
"""

import functools
import posixpath
import re
from collections.abc import Mapping
from typing import Any

from shardflow.checkpoint.dtypes import CASTABLE
from shardflow.checkpoint.layout import Layout, LayoutBuilder
from shardflow.checkpoint.model import Checkpoint, Role, SourceFile, Tensor
from shardflow.checkpoint.output import Output
from shardflow.containers.safetensors.reader import read_safetensors
from shardflow.errors import CheckpointError, UsageError
from shardflow.formats.adapter_files import CONFIG, WEIGHTS, Adapter, add_adapters
from shardflow.settings.files import parse_document
from shardflow.storage.base import Store, is_inside
from shardflow.text import some
from shardflow.transforms.selection import all_names

ADAPTER_FILES = r"adapter_model(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?"
PREFIX = "base_model.model."
_NO_RULES = "its tensors are split over tensor-parallel ranks. Say how to join them with --rules."
_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.|^(module\.)+")
#: While training, the adapter's name stands after one of these. PEFT's files leave it out.
NAMED = re.compile(
    r"(?P<module>.+)\.(?P<kind>lora_(?:embedding_)?[AB]|lora_magnitude_vector|modules_to_save|trainable_tokens_delta)"
    r"\.(?!(?:weight|bias)$)(?P<adapter>[^.]+)(?P<rest>\..+)?"
)
EMBEDDING = re.compile(r".*\.(embed_tokens|embed_in|embed_out|word_embeddings|wte|lm_head)(\.base_layer)?\.weight")


def find_adapters(
    checkpoint: Checkpoint, root: Store, warnings: list[str], config: bytes | None = None, as_saved: bool = False
) -> list[Adapter]:
    """The adapters that can be written whole. `config` is the user's, and stands in for the one at the root.

    With `as_saved`, a checkpoint that is nothing but an adapter under the names of PEFT's file counts as well.
    """
    tensors = checkpoint.state_dict()
    by_key = {name: tensors[stored] for name, stored in all_names(checkpoint).items()}
    own: dict[str, dict[str, Tensor]] = {}
    plain = {}
    for name, tensor in by_key.items():
        if match := NAMED.fullmatch(name):
            own.setdefault(match["adapter"], {})[_saved_name(match)] = tensor
        elif ".original_module." not in name:
            plain[under_prefix(name)] = tensor
    own = {name: held for name, held in own.items() if any(".lora_" in key for key in held)}
    if as_saved and not own and _is_saved_adapter(checkpoint, plain, config):
        own, plain = {"default": plain}, {}
    if not own and any(is_adapter_file(file) for file in checkpoint.side_files):
        warnings.append(
            "The adapter file beside the checkpoint is left out, since it may be stale or empty. "
            "Only LoRA adapters are rebuilt; save this one again with PEFT."
        )
    trained = {name for group in checkpoint.groups for name in group.names}
    adapters = []
    for name, held in own.items():
        adapter = with_config(checkpoint, root, name, len(own) == 1, config)
        settings = _settings(adapter.config) if adapter else {}
        in_shards = checkpoint.topology.tp > 1 and checkpoint.masters_problem
        if problem := _NO_RULES if in_shards else _problem(adapter, settings, held):
            warnings.append(f"No {WEIGHTS} is written for the LoRA adapter '{name}': {problem}")
            continue
        assert adapter
        shared = {key: t for key, t in plain.items() if t.name in trained or is_trained_bias(key, settings)}
        embeddings = saved_embeddings(checkpoint, root, adapter.folder)
        adapter.tensors = {key: plain.get(key, tensor) for key, tensor in embeddings.items()} | shared | held
        adapters.append(adapter)
    return adapters


def _is_saved_adapter(checkpoint: Checkpoint, tensors: Mapping[str, Tensor], config: bytes | None) -> bool:
    """accelerate saves this under FSDP. Other LoRA libraries have such names too, with the base weights beside them."""
    layers = [match[1] for key in tensors if (match := re.fullmatch(r"(.+)\.lora_(A\.weight|embedding_A)", key))]
    bases = (f"{layer}{suffix}" for layer in layers for suffix in (".weight", ".base_layer.weight"))
    is_peft = config or checkpoint.side_file(CONFIG) or any(PREFIX in name for name in checkpoint.state_dict())
    return bool(layers and is_peft) and not any(key in tensors and not EMBEDDING.fullmatch(key) for key in bases)


def under_prefix(name: str) -> str:
    """Return a name with exactly PEFT's prefix.

    Lightning and torch.compile put more before that prefix, and transformers' `add_adapter` has none.
    """
    before, prefix, after = _WRAPPERS.sub("", name).partition(PREFIX)
    return PREFIX + (after if prefix else before)


def _saved_name(match: re.Match[str]) -> str:
    kind = "" if match["kind"] == "modules_to_save" else f".{match['kind']}"
    rest = "" if match["kind"] == "lora_magnitude_vector" else match["rest"] or ""
    return under_prefix(match["module"] + kind + rest)


def is_adapter_file(file: SourceFile) -> bool:
    return bool(re.fullmatch(ADAPTER_FILES, posixpath.basename(file.path)))


def is_trained_bias(key: str, settings: Mapping[str, Any]) -> bool:
    suffix = {"all": ".bias", "lora_only": ".base_layer.bias"}.get(str(settings.get("bias")))
    return suffix is not None and key.endswith(suffix)


def with_config(checkpoint: Checkpoint, root: Store, name: str, alone: bool, given: bytes | None) -> Adapter | None:
    """Find an adapter's config. PEFT saves the one called `default` at the top, and others in their own folders."""
    at_top = alone or name == "default"
    if at_top and given is not None:
        return Adapter("", given)
    if name != "default" and is_inside(name) and (config := root.read_whole(f"{name}/{CONFIG}")) is not None:
        return Adapter(name, config)
    beside = [file for file in checkpoint.side_files if posixpath.basename(file.path) == CONFIG]
    if at_top and (file := min(beside, key=lambda file: file.path.count("/"), default=None)):
        return Adapter("", root.read(file, 0, file.size))
    return None


def _settings(config: bytes) -> Mapping[str, Any]:
    try:
        settings = parse_document(config, CONFIG).data
    except UsageError:
        return {}
    return settings if isinstance(settings, dict) else {}


def _problem(adapter: Adapter | None, settings: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> str | None:
    remedy = f"Export it with --model-config and the run's {CONFIG}."
    if adapter is None:
        return f"the checkpoint has no {CONFIG}, which alone records lora_alpha. {remedy}"
    if settings.get("peft_type") != "LORA":
        return f"its {CONFIG} is not that of a LoRA model (peft_type is {settings.get('peft_type')!r}). {remedy}"
    ranks = {t.shape[0] for key, t in tensors.items() if key.endswith((".lora_A.weight", ".lora_embedding_A"))}
    per_module = settings.get("rank_pattern") or settings.get("target_parameters")
    if not per_module and ranks != {settings.get("r")}:
        return f"its {CONFIG} gives r = {settings.get('r')}, but its tensors have rank {some(sorted(ranks))}. {remedy}"
    return None


def saved_embeddings(checkpoint: Checkpoint, root: Store, folder: str) -> dict[str, Tensor]:
    """Return the embeddings in the saved adapter file.

    PEFT saves a resized embedding with the adapter. If it was frozen, the Trainer stores it nowhere else.
    """
    entry = root.stat(posixpath.join(folder, WEIGHTS))
    if entry is None:
        return {}
    try:
        saved, _ = read_safetensors(root, entry, len(checkpoint.sources.files))
    except CheckpointError:
        return {}  # A damaged file is no reason to refuse the checkpoint beside it.
    found = {
        key: stored.named(key, Role.FROZEN)
        for key, stored in saved.items()
        if EMBEDDING.fullmatch(key) and stored.dtype in CASTABLE and len(stored.shape) == 2 and all(stored.shape)
    }
    if found:
        checkpoint.sources.add_file(SourceFile(entry.path, entry.size, entry.version))
    return found


def take_adapters(checkpoint: Checkpoint, root: Store) -> list[Adapter]:
    """Before a reshape: take the saved adapter files out of the side files, and return what replaces them."""
    if not any(posixpath.basename(file.path) == CONFIG or is_adapter_file(file) for file in checkpoint.side_files):
        return find_adapters(checkpoint, root, [])  # Those in folders of their own, if any.
    adapters = find_adapters(checkpoint, root, checkpoint.warnings)
    checkpoint.side_files = [file for file in checkpoint.side_files if not is_adapter_file(file)]
    return adapters


def with_adapters(output: Output, adapters: list[Adapter]) -> Output:
    """Add the adapters' files to the output of a reshape, whatever its format."""

    def add(to: Output) -> Layout:
        builder = LayoutBuilder(to.layout.sources, ())
        builder.layout = to.layout
        add_adapters(to, builder, adapters, lambda tensor: tensor.dtype)
        return to.layout

    add(output)
    if earlier := output.superseded:
        output.superseded = earlier._replace(lay_out=functools.cache(lambda: add(Output(earlier.lay_out(), "", ""))))
    return output
