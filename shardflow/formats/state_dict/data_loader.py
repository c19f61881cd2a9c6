"""Where torchtitan keeps its data loader's state, which has one entry for each data-parallel rank."""

from shardflow.checkpoint.model import Checkpoint

LOADER = "dataloader"
SKIP_LOADER = f"--checkpoint.exclude_from_loading {LOADER}"


def loader_ranks(checkpoint: Checkpoint) -> int | None:
    """Return the data-parallel size that the loader was saved at. The count of files includes TP and PP ranks."""
    values = checkpoint.training.values
    size = values.get(f"{LOADER}.world_size")
    is_saved = size and f"{LOADER}.dp_rank_0" in values and type(size.value) is int
    return int(size.value) if size and is_saved else None
