"""`verify`: two checkpoints of any layout, tensor by tensor."""

import dataclasses
import math
import re
import time
from typing import Any

import msgspec

from shardflow.checking.manifests import verify_manifests
from shardflow.checking.pairing import Pair, Pairing
from shardflow.checking.report import Difference, Verification, conclude
from shardflow.checkpoint.model import Checkpoint
from shardflow.conversion import stages
from shardflow.conversion.exported import expected_in
from shardflow.conversion.replicas import differing_replicas
from shardflow.conversion.retyping import for_reshape
from shardflow.errors import CheckpointError, UsageError
from shardflow.formats.protocol import Shape
from shardflow.options.formats import Export, Reading, Reshape
from shardflow.options.jobs import Check, Source
from shardflow.text import counted
from shardflow.transfer.planning.reads import Buffer
from shardflow.transfer.progress import Progress
from shardflow.transfer.publishing.manifest import Manifest, read_manifest
from shardflow.transfer.reading import differences
from shardflow.transfer.reading.checksums import compare_records, mismatch_in
from shardflow.transfer.reading.scanning import Row, Side, bytes_in, scan
from shardflow.transforms.selection import all_names

#: A preset's or a family's name. A manifest's other values of these options are files that the user has to name.
_BUILT_IN = re.compile(r"[\w-]+")
_FILE_OPTIONS = ("rules", "param_groups", "model_config", "hf", "tokenizer")
#: How a model is described, and not how one checkpoint of it is stored.
_SHARED_OPTIONS = ("rules", "per_rank_state", "vocab_size")


def verify(check: Check) -> Verification:
    """Raises CheckpointError, with the result as its `report`, if there are differences."""
    return verify_manifests(check) if check.other is None else _verify_tensors(check, check.other)


def _verify_tensors(check: Check, other: Source) -> Verification:
    started, hf = time.monotonic(), check.hf
    found = [stages.discover(source) for source in (check.source, other)]
    manifests = [_manifest_of(side) for side in found]
    derived = _derived(found, manifests)
    original = 0 if derived is None else 1 - derived
    made = None if derived is None else manifests[derived]
    readings = _readings(check.source.reading, made)
    for index, side in enumerate(found):
        side.source = dataclasses.replace(side.source, reading=readings[index != original])
    opened = [stages.validate(side).checkpoint for side in found]
    for checkpoint in opened:
        checkpoint.require_masters()

    models: list[Checkpoint] = list(opened)
    notes: list[str] = []
    if made and made.source.tag != found[original].found.tag:
        notes.append(f"{opened[1 - original].url} was made from the tag {made.source.tag!r}.")
    if made and made.verb == "export":
        models[original] = _as_exported(
            opened[original], found[original], found[1 - original], opened[1 - original], made, hf, notes
        )
    elif made and made.options.get("dtype"):
        models[original] = for_reshape(opened[original], _recorded(made, Reshape), found[original].root).checkpoint
    elif hf:
        raise UsageError("--hf is for an export with a manifest, and neither side is one.")
    plain = [side.found.format.shape is Shape.FILES for side in found]
    export = derived if made and made.verb == "export" else plain.index(True) if plain[0] != plain[1] else None
    pairing = Pairing((models[0], models[1]), export)
    result = opened[1 - original]  # With a tag, the user has named one file of it.
    if made and made.options.get("with_optimizer") and not (result.groups or result.tag):
        lost = f"{result.url} was exported with the optimizer's state, and no longer has it."
        pairing.differences.append(Difference("optimizer", f"{lost} {result.optimizer_problem or ''}".strip()))
    steps = [checkpoint.training.step for checkpoint in opened]
    if not any(plain) and None not in steps and steps[0] != steps[1]:
        pairing.differences.append(Difference("step", f"The step is {steps[0]} against {steps[1]}."))

    sides = [Side(checkpoint.sources, side.root) for checkpoint, side in zip(opened, found, strict=True)]
    rows = [Row(pair.tensors, pair.count) for pair in pairing.pairs]
    unequal = _compare(pairing.pairs, rows, sides, check)
    for checkpoint, read in zip(opened, sides, strict=True):
        replicas = differing_replicas(checkpoint, read.store, optimizer=any(p.tensors[0].state for p in pairing.pairs))
        unequal += [Difference(one.tensor or "", f"In {checkpoint.url}, {one.message}") for one in replicas]
        unequal += [
            Difference(record, mismatch_in(record))
            for record in compare_records(read.sources, read.spans, read.store)[1]
        ]
    if not rows and not pairing.differences:
        raise CheckpointError(f"{opened[0].url} and {opened[1].url} hold no tensors to compare.")
    urls, all_notes = (opened[0].url, opened[1].url), [*notes, *pairing.notes]
    return conclude(*urls, [*unequal, *pairing.differences], all_notes, started, tensors=len(rows), size=bytes_in(rows))


def _manifest_of(side: stages.Discovered) -> Manifest | None:
    """The manifest of the conversion that wrote this very checkpoint."""
    tag = side.found.tag
    is_file = bool(tag) and side.root.stat(tag) is not None
    manifest = read_manifest(side.root, "" if is_file else tag)
    if manifest is None or manifest.verb == "migrate" or (is_file and all(f.path != tag for f in manifest.files)):
        return None
    return manifest


def _derived(found: list[stages.Discovered], manifests: list[Manifest | None]) -> int | None:
    """The side that was made from the other, or from a checkpoint like it."""
    if manifests[0] and manifests[1] and manifests[0].fingerprint == manifests[1].fingerprint:
        return None
    for index in (1, 0):
        manifest, other = manifests[index], found[1 - index]
        if manifest and (manifest.source.url, manifest.source.tag) == (other.root.url(), other.found.tag):
            return index
    exports = [index for index, manifest in enumerate(manifests) if manifest and manifest.verb == "export"]
    if len(exports) == 1 and found[1 - exports[0]].found.format.shape is not Shape.FILES:
        return exports[0]
    return None if exports else next((index for index in (1, 0) if manifests[index]), None)


def _recorded(manifest: Manifest, kind: Any) -> Any:
    """Options as a manifest has them. It never chooses a file or a host to read."""
    options = {
        key: None
        if key in _FILE_OPTIONS and not (key in ("rules", "hf") and _BUILT_IN.fullmatch(str(value)))
        else value
        for key, value in manifest.options.items()
    }
    try:
        return msgspec.convert(options, kind)
    except msgspec.ValidationError as error:
        raise CheckpointError(f"The manifest of {manifest.source.url}'s {manifest.verb} is damaged: {error}.") from None


def _readings(given: Reading, made: Manifest | None) -> tuple[Reading, Reading]:
    """For the original and for the other side. What the user leaves out is as in the conversion between them."""
    chosen = {key: value for key, value in vars(given).items() if value != getattr(Reading(), key)}
    original = dataclasses.replace(_recorded(made, Reading) if made else Reading(), **chosen)
    shared = {key: value for key, value in vars(original).items() if key in _SHARED_OPTIONS}
    if made:
        shared["source_model_prefix"] = made.options.get("model_prefix")
        shared["source_optimizer_prefix"] = made.options.get("optimizer_prefix")
    return original, Reading(**shared if not made or made.verb != "export" else {})


def _as_exported(
    checkpoint: Checkpoint,
    original: stages.Discovered,
    export: stages.Discovered,
    result: Checkpoint,
    made: Manifest,
    hf: str | None,
    notes: list[str],
) -> Checkpoint:
    options: Export = _recorded(made, Export)
    if made.options.get("hf"):
        if not (hf or options.hf):
            raise UsageError(f"{export.root.url()} was exported with a mapping file. Name it again with --hf FILE.")
        options = dataclasses.replace(options, hf=hf or options.hf, model_config=export.root.url("config.json"))
    model = expected_in(result, checkpoint, options, original.root, export.source.options).model
    if options.trainable_only or options.include or options.exclude:
        counts = f"{len(all_names(model)):,} of {counted(len(all_names(checkpoint)), 'tensor')}"
        notes.append(f"The export was filtered, and holds {counts}. The others were not compared.")
    if options.rename or options.hf:
        notes.append(f"Names were mapped as in the export's {'--hf' if options.hf else '--rename'}.")
    if original.source.reading.working_weights:
        notes.append("The working weights were compared, and not the masters.")
    return model


def _compare(pairs: list[Pair], rows: list[Row], sides: list[Side], check: Check) -> list[Difference]:
    def look(row: int, start: int, data: list[Buffer]) -> differences.Mismatch | None:
        tensors, first = pairs[row].tensors, pairs[row].original
        found = differences.compare(start, data[first], tensors[first].dtype, data[1 - first], tensors[1 - first].dtype)
        return found._replace(values=(found.values[1], found.values[0])) if found and first else found

    unequal = []
    for row, seen in scan(sides, rows, look, check.memory, check.workers, Progress(0, bytes_in(rows))).items():
        pair, mismatch = pairs[row], differences.combined(seen)
        message = f"{pair.name} ({pair.role}): {differences.describe(mismatch, pair.shape)}."
        largest = mismatch.largest if math.isfinite(mismatch.largest) else None
        first = differences.place(mismatch.first, pair.shape)
        unequal.append(Difference(pair.name, message, pair.role, mismatch.elements, first, largest))
    return unequal
