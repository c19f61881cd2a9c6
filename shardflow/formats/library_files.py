"""What a model's library needs beside its config and tokenizer, and the model card and licence that go with it."""

import json
import posixpath
import re
from collections.abc import Mapping
from typing import Any

from shardflow.checkpoint.model import Checkpoint, SourceFile
from shardflow.errors import CheckpointError
from shardflow.formats.side_files import is_side_file
from shardflow.storage.base import Entry, Listing, Store, is_inside
from shardflow.storage.urls import find_file, open_store
from shardflow.text import decode_text

_MODULES, _CHAT_TEMPLATES = "modules.json", "additional_chat_templates"
#: One of these shows that a folder is a model's, and so that its README is the model card.
_SIGNS = ("config.json", "params.json", _MODULES)
_FILES = re.compile(
    r"(?i:readme|model_?card|notice|use_policy|licen[cs]e([-_]\w+)*|(model|weights)[-_]licen[cs]e)(\.(md|txt|rst))?"
    r"|(modules|config_sentence_transformers|sentence_\w+_config|params)\.json"
    r"|(audio_tokenizer|feature_extractor|image_processor|open_clip|(hf_)?quant(ize|ization)?)_config\.json"
    r"|normalizer\.json|(source|target)\.spm|(target_|entity_)vocab\.json|vocab-(src|tgt)\.json|bpe\.codes|emoji\.json"
)
#: A processor saves each further tokenizer in a folder, as InstructBLIP's `qformer_tokenizer`.
_FOLDERS = re.compile(rf"{_CHAT_TEMPLATES}|\w+_tokenizer|language_model")


def library_files(checkpoint: Checkpoint, root: Store, config: Mapping[str, Any]) -> dict[str, SourceFile]:
    """Return the files by their paths in the export. Where the root and the tag's folder have one, the tag's wins."""
    found: dict[str, Entry] = {}
    listings = {checkpoint.described_in: root.list_folder(checkpoint.described_in)}
    if checkpoint.tag and not checkpoint.described_in and checkpoint.tag not in listings[""].files:
        listings[checkpoint.tag] = root.list_folder(checkpoint.tag)
    # Beside a training checkpoint, an adapter's card is only PEFT's empty form.
    signs = _SIGNS if checkpoint.groups else (*_SIGNS, "adapter_config.json")
    for folder, listing in listings.items():
        if any(sign in listing.files for sign in signs):
            files = [file for name, file in sorted(listing.files.items()) if _belongs(name, config)]
            for inner in _folders(root, listing):
                files += sorted(root.walk(posixpath.join(folder, inner)), key=lambda file: file.path)
            found |= {file.path.removeprefix(f"{folder}/"): file for file in files}
    return {
        path: SourceFile(file.path, file.size, file.version)
        for path, file in found.items()
        if is_side_file(path) and is_inside(path)
    }


def is_diffusers(checkpoint: Checkpoint, config: Mapping[str, Any]) -> bool:
    """diffusers looks for its weights under no other name than its own."""
    names = (posixpath.basename(file.path) for file in checkpoint.sources.files)
    if "model_type" in config:
        return "_diffusers_version" in config and "architectures" not in config
    return "_diffusers_version" in config or any(name.startswith("diffusion_pytorch_model") for name in names)


def with_chat_templates(
    files: Mapping[str, SourceFile], tokenizer: str, storage_options: Mapping[str, Any]
) -> dict[str, SourceFile | bytes]:
    """Return `files` with the named chat templates of the user's tokenizer in place of the source's."""
    result: dict[str, SourceFile | bytes] = {p: f for p, f in files.items() if not p.startswith(f"{_CHAT_TEMPLATES}/")}
    if not find_file(tokenizer, storage_options)[1]:
        store = open_store(tokenizer, storage_options)
        listed = sorted(store.list_folder(_CHAT_TEMPLATES).files.items())
        result |= {file.path: store.read(file, 0, file.size) for name, file in listed if name.endswith(".jinja")}
    return result


def _belongs(name: str, config: Mapping[str, Any]) -> bool:
    """A model's own code may import any module beside it."""
    is_code = "auto_map" in config and name.endswith(".py") and not name.startswith("zero_to_")
    return is_code or bool(_FILES.fullmatch(name))


def _folders(root: Store, listing: Listing) -> list[str]:
    """A module without settings, such as the one that normalizes, has no folder."""
    listed = _module_folders(root, listing.files[_MODULES]) if _MODULES in listing.files else set()
    return sorted(name for name in listing.folders if name in listed or _FOLDERS.fullmatch(name))


def _module_folders(root: Store, file: Entry) -> set[str]:
    """sentence-transformers lists the modules that follow the transformer, such as `1_Pooling`."""
    try:
        modules = json.loads(decode_text(root.read(file, 0, file.size)))
        return {posixpath.normpath(module["path"]).partition("/")[0] for module in modules}
    except (ValueError, TypeError, KeyError) as error:
        raise CheckpointError(
            f"{root.url(file.path)} is not sentence-transformers' list of modules ({error!r}). Restore or rename it."
        ) from error
