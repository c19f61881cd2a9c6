"""The config and tokenizer files of a merged model."""

from collections.abc import Mapping
from typing import Any

from shardflow.checkpoint.model import Checkpoint, SourceFile, Tensor
from shardflow.conversion.lora.settings import Settings
from shardflow.conversion.model_config import CONFIG
from shardflow.formats.side_files import MODEL_FILES, TOKENIZER_FILES

_CLASSIFIERS = {"SEQ_CLS": "SequenceClassification", "TOKEN_CLS": "TokenClassification"}
_LABEL_ROWS = ("classifier.out_proj.weight", "classifier.weight", "score.weight")
_VOCABULARIES = ("tokenizer.json", "vocab.json", "vocab.txt", "tekken.json", ".model", ".tiktoken")


def side_files(adapter: Checkpoint, base: Checkpoint, notes: list[str]) -> list[SourceFile]:
    """The base's files, except where the run saved its own. Its tokenizer may have new tokens or a chat template."""
    own, theirs = ({n: f for n, f in one.files_near().items() if MODEL_FILES.fullmatch(n)} for one in (adapter, base))
    if adapter is not base and any(name.endswith(_VOCABULARIES) for name in own):
        theirs = {name: file for name, file in theirs.items() if not TOKENIZER_FILES.fullmatch(name)}
        notes.append("The tokenizer is the one that was saved with the adapter.")
    return list((theirs | own | {name: file for name, file in theirs.items() if name == CONFIG}).values())


def changed_text_settings(config: Mapping[str, Any], **settings: Any) -> dict[str, Any]:
    """Return the changes that give the language model these settings. In a model of several parts it has a config."""
    if not isinstance(text := config.get("text_config"), dict):
        return settings
    return {"text_config": text | settings} | {key: value for key, value in settings.items() if key != "vocab_size"}


def changes_for_classifier(
    config: Mapping[str, Any], settings: Settings, tensors: Mapping[str, Tensor], warnings: list[str]
) -> dict[str, Any]:
    """An adapter can bring a head that its base lacks. It does not record the names of the labels."""
    kind = _CLASSIFIERS.get(settings.task_type)
    head = next((tensors[name] for name in _LABEL_ROWS if name in tensors), None)
    if not (kind and head):
        return {}
    if not any(str(name).endswith(kind) for name in config.get("architectures") or ()):
        warnings.append(
            f"The adapter adds a head that {CONFIG} does not name. Load the result with AutoModelFor{kind}."
        )
    if len(config.get("id2label") or "01") == head.shape[0]:
        return {}
    labels = {str(index): f"LABEL_{index}" for index in range(head.shape[0])}
    return {"id2label": labels, "label2id": {label: int(index) for index, label in labels.items()}}
