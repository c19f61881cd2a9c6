"""The config and tokenizer files that go beside an export's weights."""

import json
from collections.abc import Mapping
from typing import Any

from shardflow.checkpoint.layout import LayoutBuilder
from shardflow.checkpoint.model import Checkpoint, SourceFile
from shardflow.errors import CheckpointError, UsageError
from shardflow.formats.side_files import MODEL_FILES, TOKENIZER_FILES
from shardflow.storage.base import Store
from shardflow.storage.urls import find_file, open_store
from shardflow.text import MIB, format_size, json_object, natural_key, some

CONFIG = "config.json"
_SPECIAL_TOKENS = ("bos_token", "eos_token", "pad_token")
_MAX_TOKENIZER_BYTES = 128 * MIB


def as_json_file(document: Any) -> bytes:
    return json.dumps(document, indent=2).encode() + b"\n"


def files_beside(checkpoint: Checkpoint) -> dict[str, SourceFile]:
    """Return the config and tokenizer files by name. Where two have one name, the tag folder's is taken."""
    return {name: file for name, file in checkpoint.files_near().items() if MODEL_FILES.fullmatch(name)}


def read_tokenizer(url: str, storage_options: Mapping[str, Any]) -> dict[str, bytes]:
    """A folder's tokenizer files, or one file of the `tokenizers` library, as GPT-NeoX's `vocab_file` is."""
    store, alone = find_file(url, storage_options)
    if alone:
        entries = {"tokenizer.json": alone}
    else:
        store = open_store(url, storage_options)
        listed = store.list_folder().files
        entries = {name: file for name, file in sorted(listed.items()) if TOKENIZER_FILES.fullmatch(name)}
        if not any(name.endswith((".model", ".tiktoken")) or _is_vocabulary(name) for name in entries):
            found = f"holds only {some(sorted(listed, key=natural_key))}" if listed else "does not exist or is empty"
            raise UsageError(
                f"--tokenizer: {url} {found}. Give the folder with tokenizer.json, tokenizer.model or vocab.json, "
                "by path or URL. Names on the Hugging Face Hub are not looked up."
            )
    if (size := sum(file.size for file in entries.values())) > _MAX_TOKENIZER_BYTES:
        raise UsageError(f"--tokenizer: {url} has {format_size(size)}, too much for a tokenizer. Is it the right one?")
    files = {name: store.read(file, 0, file.size) for name, file in entries.items()}
    if "tokenizer.json" in files:
        if not isinstance(json_object(files["tokenizer.json"]).get("model"), dict):
            raise UsageError(
                f"--tokenizer: {store.url(entries['tokenizer.json'].path)} is not a tokenizer.json. "
                "For a SentencePiece model or a vocab.json, give the folder that transformers saved it in."
            )
        # Without this, transformers takes the model family's class, which may cut text in another way.
        files.setdefault("tokenizer_config.json", as_json_file({"tokenizer_class": "PreTrainedTokenizerFast"}))
    return files


def _is_vocabulary(name: str) -> bool:
    return name in ("tokenizer.json", "vocab.json", "vocab.txt", "tekken.json") or ".model." in name


def _token_ids(tokenizer: Mapping[str, bytes]) -> dict[str, int]:
    """Return each token's id, or nothing where the vocabulary is not in JSON."""
    whole = json_object(tokenizer.get("tokenizer.json"))
    vocabulary = whole.get("model", {}).get("vocab") or json_object(tokenizer.get("vocab.json"))
    if isinstance(vocabulary, list):  # Unigram: pieces and their scores.
        vocabulary = {entry[0]: index for index, entry in enumerate(vocabulary)}
    return {**vocabulary, **{token["content"]: token["id"] for token in whole.get("added_tokens") or ()}}


def fit_tokenizer(config: dict[str, Any], tokenizer: Mapping[str, bytes], url: str) -> dict[str, int]:
    """Refuse a tokenizer that is too large for the model, and return the ids of the special tokens that it names."""
    try:
        ids = _token_ids(tokenizer)
        needed = max(ids.values(), default=-1) + 1
    except (LookupError, TypeError) as error:
        raise UsageError(f"--tokenizer: the vocabulary in {url} is damaged ({error!r}).") from error
    if isinstance(rows := config.get("vocab_size"), int) and needed > rows:
        raise CheckpointError(
            f"The tokenizer in {url} has {needed:,} tokens, but the model's vocabulary has {rows:,}. "
            "Give the tokenizer that it was trained with."
        )
    named = json_object(tokenizer.get("special_tokens_map.json")) | json_object(tokenizer.get("tokenizer_config.json"))
    tokens = {key: value.get("content") if isinstance(value, dict) else value for key, value in named.items()}
    return {
        f"{key}_id": ids[str(tokens[key])] for key in _SPECIAL_TOKENS if str(tokens.get(key)) in ids and key in tokens
    }


def add_model_files(
    builder: LayoutBuilder,
    root: Store,
    beside: Mapping[str, SourceFile],
    config: dict[str, Any] | None,
    dtype: str | None,
    tokenizer: tuple[str, Mapping[str, bytes]] | None,
    notes: list[str],
) -> Mapping[str, Any]:
    """Add the config and tokenizer files, and return the config.

    `config` replaces the one beside the checkpoint, and `tokenizer` replaces all of its tokenizer files.
    """
    saved = json_object(root.read(file, 0, file.size)) if (file := beside.get(CONFIG)) else {}
    written = dict(saved if config is None else config)
    # transformers casts the weights to this type as it loads them.
    if stale := [key for key in ("dtype", "torch_dtype") if dtype and written.get(key, dtype) != dtype]:
        written |= dict.fromkeys(stale, dtype)
        notes.append(f"config.json now gives {dtype} as the model's type.")
    files: dict[str, SourceFile | bytes] = dict(beside)
    if tokenizer:
        url, contents = tokenizer
        files = {name: file for name, file in files.items() if not TOKENIZER_FILES.fullmatch(name)} | dict(contents)
        special = fit_tokenizer(written, contents, url)
        written |= {key: value for key, value in special.items() if config and written.get(key) is None}
    if config is not None or stale:
        files[CONFIG] = as_json_file(written)
    add_files(builder, files)
    return written


def add_files(builder: LayoutBuilder, files: Mapping[str, SourceFile | bytes]) -> None:
    for path, content in files.items():
        if isinstance(content, bytes):
            builder.add_file(path, content)
        else:
            builder.copy_file(path, content)
