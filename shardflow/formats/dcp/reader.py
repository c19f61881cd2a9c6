"""Reads a DCP checkpoint's metadata and its chunks' headers into the model."""

import posixpath
from typing import cast

from shardflow.checkpoint.leaves import Leaf, Leaves
from shardflow.checkpoint.model import Checkpoint, SourceFile, Sources
from shardflow.checkpoint.topology import Topology
from shardflow.containers.dcp.archives import FOREIGN
from shardflow.containers.dcp.metadata import METADATA, Metadata
from shardflow.containers.dcp.reader import Archives, read_metadata
from shardflow.containers.read_errors import read_all, refuse
from shardflow.containers.stored import add_leaves
from shardflow.errors import CheckpointError
from shardflow.formats.dcp.discovery import DATA_FILE, Found
from shardflow.formats.options import ReadOptions, WriteOptions
from shardflow.formats.side_files import is_side_file
from shardflow.formats.state_dict.reader import read_state_dict
from shardflow.options.formats import Reshape
from shardflow.storage.base import Store
from shardflow.text import some


def read_checkpoint(root: Store, found: Found, options: ReadOptions) -> Checkpoint[Leaves]:
    """The result's `native` is everything that was saved, under its own keys."""
    sources = Sources([SourceFile(file.path, file.size, file.version) for file in found.metadata])
    parts = read_all(lambda file: read_metadata(root, file), found.metadata, lambda file: root.url(file.path))
    metadata = _join(root, parts)
    archives = Archives(root, found.listing, metadata, sources)
    ranks = [int(match[1]) for file in sources.files if (match := DATA_FILE.fullmatch(posixpath.basename(file.path)))]
    topology = Topology(dp=max(ranks, default=0) + 1)
    leaves: Leaves = {}
    checkpoint = Checkpoint(format="dcp", url=root.url(), topology=topology, sources=sources, native=leaves)
    checkpoint.warnings += found.warnings
    _add_leaves(checkpoint, metadata, archives)
    read_state_dict(checkpoint, leaves, root, options, metadata.roles)
    read = {file.path for file in sources.files}
    checkpoint.side_files = [
        SourceFile(file.path, file.size, file.version)
        for name, file in sorted(found.listing.files.items())
        if is_side_file(name) and name not in read and not name.endswith((".distcp", METADATA))
    ]
    return checkpoint


def without_fused_optimizer(source: Checkpoint, options: WriteOptions[Reshape]) -> Checkpoint:
    """Sort the keys again as the first release did, whose copies of such checkpoints are right and keep their bytes."""
    result = Checkpoint(
        format=source.format,
        url=source.url,
        topology=source.topology,
        sources=source.sources,
        native=source.native,
        side_files=source.side_files,
        pickle_protocol=source.pickle_protocol,
    )
    reading = ReadOptions(options.reading, options.storage_options, weights_only=True)
    read_state_dict(result, cast(Leaves, source.native), options.root, reading)
    return result


def _join(root: Store, parts: list[Metadata]) -> Metadata:
    """Merge the metadata of several ranks. Of a chunk that several saved, the first rank's copy is kept."""
    joined = parts[0]
    for part in parts[1:]:
        for key, item in part.items.items():
            known = joined.items.setdefault(key, item)
            if (known.dtype, known.shape) != (item.dtype, item.shape):
                raise CheckpointError(f"The ranks' metadata in {root.url()} disagree on the type or shape of {key}.")
            boxes = {chunk[:2] for chunk in known.chunks}
            known.chunks.extend([chunk for chunk in item.chunks if chunk[:2] not in boxes])
            known.sharded |= len(known.chunks) > 1
        joined.roles |= part.roles
    return joined


def _add_leaves(checkpoint: Checkpoint[Leaves], metadata: Metadata, archives: Archives) -> None:
    findings, foreign = [], []
    for key, item in metadata.items.items():
        try:
            if item.dtype:
                checkpoint.native[key] = Leaf(item.path, archives.stored(key))
            elif (opened := archives.value(key)).value is FOREIGN:
                foreign.append(key)
            else:
                add_leaves(checkpoint.native, item.path, opened.value)
                checkpoint.pickle_protocol = max(checkpoint.pickle_protocol, opened.protocol)
        except CheckpointError as error:
            findings.append(f"In {checkpoint.url}, {str(error).rstrip('.')}.")
    refuse(findings, f"{METADATA} is damaged, or not every rank's pieces were saved.")
    if foreign:
        problem = f"These values in {checkpoint.url} were not saved by torch.save, or are damaged: {some(foreign)}."
        checkpoint.account.hold(dict.fromkeys(foreign, FOREIGN))
        checkpoint.account.drop(foreign, "it was not saved by torch.save, or is damaged")
        checkpoint.warnings.append(f"{problem} They are left out.")
        if any(".param_groups" in key for key in foreign):
            checkpoint.optimizer_problem = problem
