"""torchtitan's checkpoints as a target. Their files are DCP's, so as a source they are in the `dcp` format."""

from typing import Literal, cast

from shardflow.checkpoint.file_names import FileNames
from shardflow.checkpoint.leaves import Leaves
from shardflow.checkpoint.model import Checkpoint
from shardflow.checkpoint.output import Output
from shardflow.formats.options import ReadOptions, WriteOptions
from shardflow.formats.protocol import Found, OtherFormatError, Place, WritableFormat
from shardflow.formats.state_dict.data_loader import loader_ranks
from shardflow.formats.torchtitan.settings import Settings
from shardflow.options.formats import Reshape
from shardflow.storage.base import Listing


class Torchtitan(WritableFormat):
    name = "torchtitan"
    sign = "step-N/, which is read as dcp"
    file_names = FileNames("(?!)")
    options = frozenset({"dp", "tp", "pp", "ep"})
    naming = "torchtitan"
    verb: Literal["export", "reshape"] = "reshape"
    settings = Settings
    naming_settings = frozenset({"version", "split_qkv"})

    def detect(self, listing: Listing) -> bool:
        return False

    def discover(self, place: Place) -> Found:
        raise OtherFormatError(place.store)

    def read(self, found: Found, options: ReadOptions) -> Checkpoint:
        raise OtherFormatError(found.root)

    def takes_over(self, checkpoint: Checkpoint, target: Reshape) -> bool:
        """torchtitan keeps the model's names at the top level, so a checkpoint with a prefix is another trainer's."""
        keeps_keys = not target.hf and target.model_prefix is None and target.optimizer_prefix is None
        is_resized = target.dp is not None and loader_ranks(checkpoint) not in (None, target.dp)
        is_dcp = checkpoint.format == "dcp" and keeps_keys and is_resized
        return is_dcp and checkpoint.module.keys() <= cast(Leaves, checkpoint.native).keys()

    def lay_out(self, checkpoint: Checkpoint, options: WriteOptions[Reshape]) -> Output:
        from shardflow.formats.torchtitan.writer import lay_out_torchtitan

        return lay_out_torchtitan(checkpoint, options)
