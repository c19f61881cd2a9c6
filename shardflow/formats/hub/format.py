"""safetensors and torch files as formats. Their reader and writer are imported only when they are used."""

from typing import Literal

from shardflow.checkpoint.model import Checkpoint
from shardflow.checkpoint.output import Output
from shardflow.formats.hub import discovery
from shardflow.formats.hub.file_names import HubNames
from shardflow.formats.options import ReadOptions, WriteOptions
from shardflow.formats.protocol import Found, Place, Shape, WritableFormat
from shardflow.formats.state_dict import STATE_DICT_OPTIONS
from shardflow.options.formats import Export
from shardflow.storage.base import Entry, Listing, Store


class _HubFormat(WritableFormat):
    file_names = HubNames()
    shape = Shape.FILES
    options = STATE_DICT_OPTIONS | {"with_optimizer", "tokenizer"}
    verb: Literal["export", "reshape"] = "export"

    def detect_file(self, store: Store, file: Entry) -> bool:
        return discovery.format_of_file(store, file) == self.name

    def single_files(self, listing: Listing) -> list[str]:
        return discovery.single_files(listing, self.name)

    def discover(self, place: Place) -> Found:
        files = discovery.discover(place.store, place.listing, self.name, place.name)
        return Found(self, place.store, files.tag, files)

    def read(self, found: Found, options: ReadOptions) -> Checkpoint:
        from shardflow.formats.hub.reader import read_checkpoint

        return read_checkpoint(found.root, found.files, self.name, options.reading, options.param_groups)

    def lay_out(self, checkpoint: Checkpoint, options: WriteOptions[Export]) -> Output:
        from shardflow.formats.hub.writer import lay_out_export

        return lay_out_export(checkpoint, options)


class Safetensors(_HubFormat):
    name = "safetensors"
    sign = "*.safetensors, or its index"

    def detect(self, listing: Listing) -> bool:
        return bool(discovery.file_sets(listing, self.name, any_name=True))


class Torch(_HubFormat):
    name = "torch"
    sign = "pytorch_model.bin, its index, *.pt or *.pth"

    def detect(self, listing: Listing) -> bool:
        """Only one of transformers' names counts, because much else ends in .pt or .bin."""
        return bool(discovery.file_sets(listing, self.name, any_name=False))

    def detect_when_named(self, listing: Listing) -> bool:
        return bool(discovery.file_sets(listing, self.name, any_name=True))
