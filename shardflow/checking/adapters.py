"""Pairs the tensors of the LoRA adapter that an export wrote for PEFT with those of its checkpoint."""

import posixpath

from shardflow.checking.pairing import Pairing
from shardflow.checkpoint.model import Role, SourceFile
from shardflow.containers.read_errors import read_all
from shardflow.containers.safetensors.reader import read_safetensors
from shardflow.formats.adapter_files import WEIGHTS


def pair_adapters(pairing: Pairing) -> None:
    sides = pairing.sides
    original, export = sides if sides[0].adapters else sides[::-1]
    root, sources = export.discovered.root, export.checkpoint.sources
    # With a tag, the user has named one file of the export.
    written = {file.path for file in export.manifest.files} if export.manifest and not export.checkpoint.tag else set()
    for adapter in original.adapters:
        if (path := posixpath.join(adapter.folder, WEIGHTS)) not in written:
            continue
        if (file := root.stat(path)) is None:
            pairing.tally.differ(path, "file", f"is missing from {export.url}")
            continue
        index = sources.add_file(SourceFile(file.path, file.size, file.version))
        ((stored, _),) = read_all(
            lambda at: read_safetensors(root, *at), [(file, index)], lambda at: root.url(at[0].path)
        )
        for key in sorted(stored.keys() | adapter.tensors.keys()):
            if key in stored and key in adapter.tensors:
                both = [adapter.tensors[key], stored[key].named(key, Role.WEIGHT)]
                first, second = both if original is sides[0] else both[::-1]
                pairing.add(key, path, first, second)
            else:
                pairing.tally.differ(key, path, f"is only in {(export if key in stored else original).url}")
