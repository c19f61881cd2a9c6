"""Recognizes the file names of a job with Ulysses sequence parallelism.

Such a job has a whole model on each rank, and ZeRO partitions its state over all ranks. Some DeepSpeed releases, such
as 0.18, still put a rank's place in its sequence group where the model-parallel rank belongs. Four ranks in groups of
two then save `zero_pp_rank_0_mp_rank_00`, `1_mp_rank_01`, `2_mp_rank_00` and `3_mp_rank_01`.
"""

import re
from collections.abc import Iterable
from typing import Any

from shardflow.checkpoint.rank_files import parse_rank_file

RENAMED = (
    "The files are numbered by Ulysses' sequence rank, and are read as plain data-parallel ranks. A reshape names them "
    "all mp_rank_00, as DeepSpeed 0.20 does. Client state in a second mp_rank_*_model_states.pt is not used."
)


def declares_sequence_ranks(model_state: dict[str, Any]) -> bool:
    config = model_state.get("ds_config")
    size = config.get("sequence_parallel_size") if isinstance(config, dict) else None
    return isinstance(size, int) and size > 1


def has_sequence_ranks(names: Iterable[str], declared: bool) -> bool:
    """Return whether the files of a job without model parallelism carry sequence ranks, and are not an older save's.

    Without ZeRO no name has a data-parallel rank, and only the config can have `declared` it.
    """
    files = [file for name in names if (file := parse_rank_file(name)) and file.kind in ("model", "optimizer")]
    ranks = {(file.dp_rank, file.mp_rank) for file in files if file.dp_rank is not None}
    if not ranks:
        return declared and any(file.mp_rank for file in files)
    return any(mp for _, mp in ranks) and len(dict(ranks)) == len(ranks) and all(mp <= dp for dp, mp in ranks)


def without_sequence_rank(name: str) -> str:
    return re.sub(r"mp_rank_[0-9]+", "mp_rank_00", name)
