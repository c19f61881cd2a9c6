"""The names of rank files, and of the files and folders around them."""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

MODEL, OPTIMIZER, EXTRA = "model", "optim", "extra_state"
FSDP_CONFIG, LORA_META, HUGGINGFACE = "fsdp_config.json", "lora_train_meta.json", "huggingface"
ROLES = ("actor", "critic")
STEP_FOLDER = re.compile(r"global_step_([0-9]+)")
#: The fine-tuning trainer saves one for each rank.
DATA_LOADER = re.compile(r"data(_[0-9]+)?\.pt")
VERL_FILE = re.compile(rf"({MODEL}|{OPTIMIZER}|{EXTRA})_world_size_([0-9]{{1,6}})_rank_([0-9]{{1,6}})\.pt")
#: Such as `rank_0.pt`, `optimizer-rank0.pth` and `model_shard_00_of_08.pt`.
_PLAIN_FILE = re.compile(
    r"(?P<before>|[^.].*?[_.-])(?:rank|shard)[_-]?(?P<rank>[0-9]{1,6})(?:[_-]?of[_-]?(?P<ranks>[0-9]{1,6}))?"
    r"(?P<after>[_.-]\D.*)?\.(?:pt|pth|bin|ckpt)"
)
_OTHER_STATE = re.compile(r"extra|rng|random|sched|scaler|data|train(er|ing)?_state")


class RankFile(NamedTuple):
    kind: str
    #: What the files of all ranks have alike in their names.
    stem: str
    rank: int
    #: None if the name does not give it.
    world_size: int | None


def file_name(kind: str, world_size: int, rank: int) -> str:
    return f"{kind}_world_size_{world_size}_rank_{rank}.pt"


def parse(name: str) -> RankFile | None:
    if match := VERL_FILE.fullmatch(name):
        return RankFile(match[1], match[1], int(match[3]), int(match[2]))
    if match := _PLAIN_FILE.fullmatch(name):
        stem = f"{match['before']}*{match['after'] or ''}"
        kind = OPTIMIZER if "optim" in stem.lower() else EXTRA if _OTHER_STATE.search(stem.lower()) else MODEL
        return RankFile(kind, stem, int(match["rank"]), int(match["ranks"]) if match["ranks"] else None)
    return None


def rank_files(names: Iterable[str]) -> dict[str, RankFile]:
    """Return the rank files among a folder's files. Where some have verl's names, no others count."""
    found = {name: file for name in names if (file := parse(name))}
    return {name: file for name, file in found.items() if VERL_FILE.fullmatch(name)} or found


def shows_plain_ranks(names: Iterable[str]) -> bool:
    """Whether the model is in files of several ranks. One such file alone is an ordinary torch file."""
    ranks = defaultdict(set)
    for file in rank_files(names).values():
        if file.kind == MODEL:
            ranks[file.stem].add(file.rank)
    return any(len(found) > 1 for found in ranks.values())
