"""Lists the tensors of DeepSpeed's files in the checkpoint's account, with the ranks' files folded into one."""

from collections.abc import Iterable, Sequence

from shardflow.checkpoint.model import Checkpoint
from shardflow.checkpoint.rank_files import parse_rank_file
from shardflow.containers.nested_tensors import tensors_in
from shardflow.containers.torch_zip.reader import Archive
from shardflow.storage.base import Entry

_NATIVE_ONLY = "only DeepSpeed's own layout, at the same stage and sizes, is sure to have a place for it"


def list_keys(
    checkpoint: Checkpoint, models: Iterable[Archive], optimizers: Sequence[Archive], saved: Iterable[Entry] = ()
) -> None:
    """`saved` are the optimizer's files, and `optimizers` is empty if they were not opened.

    The model files of the other data-parallel ranks are not walked, since they were merged with rank 0's.
    """
    account = checkpoint.account
    account.unopened = {} if optimizers else {file.path: True for file in saved}
    first = [one for one in models if not ((file := parse_rank_file(one.name)) and file.dp_rank)]
    for prefix, archives in (("model_states", first), ("optim_states", optimizers)):
        for archive in archives:
            account.hold(dict(tensors_in(archive.value, prefix)))
        account.drop([f"{prefix}."], _NATIVE_ONLY)
    account.drop(["model_states.module."], "it is a working copy, and its master is used in its place")
    for source in checkpoint.sources.files:
        if (file := parse_rank_file(source.path)) and file.kind == "model" and file.dp_rank:
            account.drop_file(source.path, "it differs from rank to rank, and not every rank's is written")
