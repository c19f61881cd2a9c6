"""PyTorch Distributed Checkpoint as a format. Its reader and writer are imported only when they are used."""

import dataclasses
import re
from collections.abc import Collection
from typing import Literal

from shardflow.checkpoint.file_names import FileNames
from shardflow.checkpoint.model import Checkpoint
from shardflow.checkpoint.output import Output
from shardflow.containers.dcp.metadata import METADATA
from shardflow.formats.dcp import discovery, steps
from shardflow.formats.options import ReadOptions, WriteOptions
from shardflow.formats.protocol import Found, Place, WritableFormat
from shardflow.formats.state_dict import STATE_DICT_OPTIONS
from shardflow.formats.state_dict.fused import fused_names
from shardflow.options.formats import Reshape
from shardflow.storage.base import Listing, Store


class _Names(FileNames):
    def is_opened_instead(self, path: str, paths: Collection[str], pointers: Collection[str]) -> bool:
        """With a pointer left in it, the folder would be read as the older checkpoint that the pointer names."""
        return METADATA in paths and path in pointers


class Dcp(WritableFormat):
    name = "dcp"
    sign = ".metadata and *.distcp"
    file_names = _Names(discovery.OWN_FILE.pattern, re.escape(METADATA))
    options = STATE_DICT_OPTIONS | {"dp", "model_prefix", "optimizer_prefix"}
    verb: Literal["export", "reshape"] = "reshape"

    def detect_above(self, store: Store, listing: Listing, tag: str | None) -> bool:
        return steps.find_steps(store, listing, tag) is not None

    def detect(self, listing: Listing) -> bool:
        return discovery.shows(listing)

    def discover(self, place: Place) -> Found:
        if run := steps.find_steps(place.store, place.listing, place.name):
            folder, warnings = steps.choose_step(run, place.name)
            files = discovery.discover(folder, folder.list_folder())
            return Found(self, folder, "", dataclasses.replace(files, warnings=warnings))
        return Found(self, place.store, "", discovery.discover(place.store, place.listing))

    def read(self, found: Found, options: ReadOptions) -> Checkpoint:
        from shardflow.formats.dcp.reader import read_checkpoint

        return read_checkpoint(found.root, found.files, options)

    def looks_whole(self, found: Found) -> bool:
        from shardflow.containers.dcp.glance import glance

        return len(found.files.metadata) == 1 and glance(found.root, found.files.metadata[0]) is not None

    def lay_out(self, checkpoint: Checkpoint, options: WriteOptions[Reshape]) -> Output:
        from shardflow.formats.dcp.reader import without_fused_optimizer
        from shardflow.formats.dcp.writer import lay_out_dcp

        if checkpoint.format == self.name and fused_names(checkpoint) and not options.reading.param_groups:
            checkpoint = without_fused_optimizer(checkpoint, options)
        return lay_out_dcp(checkpoint, options.target, options.reading)
