"""Accounts for the files and folders beside a checkpoint, among which may be a second model or a critic."""

import contextlib
import posixpath
import re
from collections.abc import Iterator

from shardflow.checkpoint.file_names import MANIFEST_NAME
from shardflow.checkpoint.layout import Layout
from shardflow.checkpoint.model import Checkpoint
from shardflow.conversion.account.folding import Line
from shardflow.errors import StorageError
from shardflow.formats import detection, registry
from shardflow.formats.side_files import RANDOM_STATE_PATTERN
from shardflow.storage.base import Listing, Store
from shardflow.text import natural_key

ANOTHER_MODEL = "it may hold another model or its optimizer, which needs a conversion of its own"
_NOT_TAKEN = "it lies beside the checkpoint, and this job has no use for it"
_OTHER_STEP = "it is another save of the run"
_TENSOR_FILE = re.compile(r".*\.(safetensors|bin|pt|pth|ckpt|distcp|gguf|h5|msgpack|npz|onnx)")
_GATHERED = "it is taken for the trainer's gathered copy of the checkpoint's weights"
_GATHERING_FORMATS = ("deepspeed", "universal")
_WHOLE_MODEL = re.compile(r"(pytorch_)?model(-\d+-of-\d+)?\.(safetensors|bin)")
_TRAINER_FILE = re.compile(
    rf"(training_args|optimizer|scheduler|scaler|sampler)\.\w+|{RANDOM_STATE_PATTERN}|.*_(model|optim)_states\.pt"
)
#: What trainers call the folders of models that they train side by side.
_MODEL_FOLDER = re.compile(r"(actor|critic|ref|reference|reward|policy|value|ema|pytorch_model(_fsdp)?)(_model|_\d+)?")
_STEP_FOLDER = re.compile(r"(checkpoint|(global_)?step|iter|epoch)[-_]?\d+.*")
_MAX_FOLDERS_SEARCHED = 32


def file_lines(checkpoint: Checkpoint, layout: Layout, given: Store, root: Store) -> Iterator[Line]:
    """`given` is the folder or file that the user named, and `root` the folder that the checkpoint was read from."""
    read = {file.path for file in layout.sources.files} | {MANIFEST_NAME, *registry.file_roles().pointers}
    written = {file.path for file in layout.files}
    listing = _listing(given) if checkpoint.tag not in read else Listing()
    beside = [file.path for file in checkpoint.side_files]
    if given.url() == root.url():
        beside += listing.files
    elif not checkpoint.tag:
        beside += _listing(root).files
    unopened = {path.removeprefix(f"{checkpoint.tag}/") for path in checkpoint.account.unopened}
    for path in sorted(set(beside) - read - unopened - checkpoint.account.unopened.keys(), key=natural_key):
        name = posixpath.basename(path)
        if checkpoint.format in _GATHERING_FORMATS and _WHOLE_MODEL.fullmatch(path):
            yield Line(path, "dropped", _GATHERED, topic=path)
        elif {path, path.removeprefix(f"{checkpoint.tag}/")} & written and not _WHOLE_MODEL.fullmatch(name):
            yield Line(path, "computed", "it is written anew")
        elif reason := checkpoint.account.dropped_files.get(path):
            yield Line(path, "dropped", reason, topic=path)
        elif _TENSOR_FILE.fullmatch(name) and not _TRAINER_FILE.fullmatch(name) and not name.startswith("."):
            yield Line(path, "dropped", ANOTHER_MODEL, topic=path)
        elif not name.startswith("."):
            yield Line(path, "dropped", _NOT_TAKEN, topic=path if _TENSOR_FILE.fullmatch(name) else "")
    yield from (Line(file.path, "carried") for file in checkpoint.side_files if file.path in read)

    stated = {path: reason for path, reason in checkpoint.account.dropped_files.items() if path.endswith("/")}
    yield from (Line(path, "dropped", reason, topic=path) for path, reason in stated.items())
    used = {folder for path in (*read, *beside) for folder in _folders_of(root.url(path))}
    known = {posixpath.basename(path[:-1]) for path in stated}
    folders = [name for name in listing.folders if given.url(name) not in used and name not in known]
    yield from _folder_lines(given, folders, "")
    own, parent = posixpath.basename(given.root), given.parent()
    if parent and _MODEL_FOLDER.fullmatch(own):
        siblings = filter(_MODEL_FOLDER.fullmatch, _listing(parent).folders)
        yield from _folder_lines(parent, [n for n in siblings if parent.url(n) not in used and n not in known], "../")


def _folder_lines(store: Store, folders: list[str], prefix: str) -> Iterator[Line]:
    steps = set(filter(_STEP_FOLDER.fullmatch, folders))
    yield from (Line(f"{prefix}{name}/", "dropped", _OTHER_STEP) for name in sorted(steps, key=natural_key))
    others = sorted(set(folders) - steps, key=lambda name: (not _MODEL_FOLDER.fullmatch(name), natural_key(name)))
    others = [name for name in others if not name.startswith(".")]
    inside = detection.listings_of(store, others[:_MAX_FOLDERS_SEARCHED])
    for name in others:
        path, listing = f"{prefix}{name}/", inside.get(name, Listing())
        has_tensors = detection.format_of(listing) or any(map(_TENSOR_FILE.fullmatch, listing.files))
        if MANIFEST_NAME not in listing.files and (has_tensors or _MODEL_FOLDER.fullmatch(name)):
            yield Line(path, "dropped", ANOTHER_MODEL, topic=path)
        else:
            yield Line(path, "dropped", _NOT_TAKEN)


def _folders_of(url: str) -> Iterator[str]:
    while "/" in url:
        url = url.rpartition("/")[0]
        yield url


def _listing(store: Store) -> Listing:
    with contextlib.suppress(StorageError):  # Access may be granted for the checkpoint alone.
        return store.list_folder()
    return Listing()
