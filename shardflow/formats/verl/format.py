"""FSDP's rank files as a format. Its reader and writer are imported only when they are used."""

from typing import Literal

from shardflow.checkpoint.file_names import FileNames
from shardflow.checkpoint.model import Checkpoint
from shardflow.checkpoint.output import Output
from shardflow.checkpoint.pointers import TRACKER
from shardflow.formats.options import ReadOptions, WriteOptions
from shardflow.formats.protocol import Found, Place, WritableFormat
from shardflow.formats.verl import discovery
from shardflow.formats.verl.file_names import VERL_FILE, shows_plain_ranks
from shardflow.formats.verl.settings import Settings
from shardflow.options.formats import Reshape
from shardflow.storage.base import Listing, Store


class Verl(WritableFormat):
    name = "verl"
    sign = "model_world_size_*_rank_*.pt, or other torch files for each FSDP rank"
    file_names = FileNames(VERL_FILE.pattern, r"model_world_size_[0-9]+_rank_[0-9]+\.pt", (TRACKER,))
    outranks = ("safetensors", "torch")
    options = frozenset({"tie", "frozen", "buffers", "param_groups", "working_weights", "dp", "replicas"})
    naming = "transformers"
    verb: Literal["export", "reshape"] = "reshape"
    settings = Settings

    def detect_above(self, store: Store, listing: Listing, tag: str | None) -> bool:
        return discovery.is_step_or_run(store, listing, tag)

    def detect(self, listing: Listing) -> bool:
        return discovery.has_rank_files(listing)

    def detect_when_named(self, listing: Listing) -> bool:
        return shows_plain_ranks(listing.files)

    def discover(self, place: Place) -> Found:
        files = discovery.discover(place.store, place.listing, place.name)
        first, *others = files.roles
        return Found(self, place.store, first, files, tuple(others))

    def read(self, found: Found, options: ReadOptions) -> Checkpoint:
        from shardflow.formats.verl.reader import read_checkpoint

        return read_checkpoint(found.root, found.files, options)

    def lay_out(self, checkpoint: Checkpoint, options: WriteOptions[Reshape]) -> Output:
        from shardflow.formats.verl.writer import lay_out_ranks

        return lay_out_ranks(checkpoint, options)
