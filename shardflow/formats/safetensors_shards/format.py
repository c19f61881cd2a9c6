"""Sharded safetensors as a format. Its reader is imported only when it is used."""

from shardflow.checkpoint.file_names import FileNames
from shardflow.checkpoint.model import Checkpoint
from shardflow.formats.options import ReadOptions
from shardflow.formats.protocol import Format, Found, Place, Shape
from shardflow.formats.safetensors_shards.discovery import NEMO_MODEL, SHARD, has_shards
from shardflow.storage.base import Listing, Store


class SafetensorsShards(Format):
    name = "safetensors_shards"
    sign = "shard-*-model-*-of-*.safetensors"
    file_names = FileNames(SHARD.pattern)
    shape = Shape.FILES
    outranks = ("safetensors", "torch")
    options = frozenset({"tie", "frozen", "buffers"})

    def detect_above(self, store: Store, listing: Listing, tag: str | None) -> bool:
        """NeMo AutoModel saves the weights in `model/`. Its `optim/` beside them is a DCP checkpoint with no model."""
        return not tag and NEMO_MODEL in listing.folders and has_shards(store.list_folder(NEMO_MODEL))

    def detect(self, listing: Listing) -> bool:
        """Where the shards were joined in their own folder, the joined files are read."""
        joined = {"model.safetensors", "model.safetensors.index.json"}
        return has_shards(listing) and joined.isdisjoint(listing.files)

    def discover(self, place: Place) -> Found:
        store = place.store if self.detect(place.listing) else place.store.child(NEMO_MODEL)
        return Found(self, store, "", store.list_folder())

    def read(self, found: Found, options: ReadOptions) -> Checkpoint:
        from shardflow.formats.safetensors_shards.reader import read_checkpoint

        return read_checkpoint(found.root, found.files, options)
