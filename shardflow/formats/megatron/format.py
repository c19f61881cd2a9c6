"""Megatron-Core's checkpoints as a format. The reader and the writer are imported only when they are used."""

from typing import Literal

from shardflow.checkpoint.file_names import FileNames
from shardflow.checkpoint.model import Checkpoint
from shardflow.checkpoint.output import Output
from shardflow.checkpoint.pointers import TRACKER
from shardflow.formats.megatron import discovery
from shardflow.formats.megatron.settings import Settings
from shardflow.formats.options import ReadOptions, WriteOptions
from shardflow.formats.protocol import Found, Place, Shape, WritableFormat
from shardflow.options.formats import Reshape
from shardflow.storage.base import Listing


class Megatron(WritableFormat):
    name = "megatron"
    sign = f"{TRACKER}, metadata.json beside .metadata, or mp_rank_*/"
    #: It claims no data files, since they are DCP's and torch's, and those formats know how they belong together.
    file_names = FileNames("(?!)", pointers=(TRACKER,))
    shape = Shape.TAGGED
    outranks = ("dcp", "safetensors", "torch")
    options = frozenset(
        {"working_weights", "vocab_size", "param_groups", "pp", "tp", "dp", "ep", "stage_starts", "layer_spec"}
    )
    naming = "megatron"
    verb: Literal["export", "reshape"] = "reshape"
    settings = Settings

    def detect(self, listing: Listing) -> bool:
        return discovery.shows(listing)

    def is_tag_folder(self, listing: Listing) -> bool:
        return discovery.is_iteration(listing)

    def discover(self, place: Place) -> Found:
        root, files = discovery.discover(place)
        return Found(self, root, files.tag, files)

    def read(self, found: Found, options: ReadOptions) -> Checkpoint:
        from shardflow.formats.megatron.reader import read_checkpoint

        return read_checkpoint(found.root, found.files, options)

    def looks_whole(self, found: Found) -> bool:
        from shardflow.formats.megatron.torch_dist import looks_whole

        return not found.files.is_legacy and looks_whole(found.root, found.files)

    def lay_out(self, checkpoint: Checkpoint, options: WriteOptions[Reshape]) -> Output:
        from shardflow.formats.megatron.writer import lay_out_megatron

        return lay_out_megatron(checkpoint, options.target, options.settings, options.config)
