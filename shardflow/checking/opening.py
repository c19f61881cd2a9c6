"""Opens the two sides of a `verify` or a `diff`. Where one was made from the other, its manifest says how."""

import contextlib
import dataclasses
import re
from collections.abc import Callable, Sequence
from typing import Any

import msgspec

from shardflow.checking.namings import into_one_naming
from shardflow.checking.other_sources import other_sources
from shardflow.checking.report import Difference, Tally
from shardflow.checkpoint.model import Checkpoint, Tensor
from shardflow.conversion import stages
from shardflow.conversion.combining import combined
from shardflow.conversion.dequantizing import dequantized, find_quantized
from shardflow.conversion.exported import expected_in
from shardflow.conversion.model_config import saved_config
from shardflow.conversion.replicas import differing_replicas
from shardflow.conversion.retyping import for_reshape
from shardflow.errors import CheckpointError, UsageError
from shardflow.formats.adapter_files import CONFIG as ADAPTER_CONFIG
from shardflow.formats.adapter_files import Adapter
from shardflow.formats.options import NoSettings, WriteOptions
from shardflow.formats.protocol import Shape
from shardflow.options.formats import Export, Reading, Reshape
from shardflow.options.jobs import Source
from shardflow.text import counted
from shardflow.transfer.publishing.manifest import Manifest, read_manifest
from shardflow.transforms.selection import all_names, select

#: A preset's or a family's name. A manifest's other values of these options are files that the user has to name.
_BUILT_IN = re.compile(r"[\w-]+")
_FILE_OPTIONS = ("rules", "param_groups", "model_config", "hf", "tokenizer")
#: How a model is described, and not how one checkpoint of it is stored.
_SHARED_OPTIONS = ("rules", "per_rank_state", "vocab_size")


@dataclasses.dataclass
class Opened:
    """One side of a comparison."""

    discovered: stages.Discovered
    #: The manifest of the conversion that wrote it.
    manifest: Manifest | None
    checkpoint: Checkpoint
    #: What the other side should hold: the checkpoint itself, or what their conversion makes of it.
    model: Checkpoint
    #: Whether it is taken for a conversion of the other side, and whether its manifest names that very checkpoint.
    is_result: bool = False
    is_direct_result: bool = False
    #: The type that the export on the other side had to write each tensor in, where its manifest shows that.
    exported_dtype: Callable[[Tensor], str] | None = None
    #: The LoRA adapters that the export on the other side wrote beside its model.
    adapters: Sequence[Adapter] = ()
    #: What the result calls this side, where its `model` is more than the checkpoint at `url`.
    title: str = ""

    @property
    def url(self) -> str:
        return self.checkpoint.url

    @property
    def is_export(self) -> bool:
        return _is_export(self.manifest)

    @property
    def is_plain_files(self) -> bool:
        return self.discovered.found.format.shape is Shape.FILES


def open_sides(
    source: Source, other: Source, hf: str | None, tally: Tally, base: str | None = None, plain: bool = False
) -> tuple[Opened, Opened]:
    """With `plain`, each side's `model` has the weights that its FP8 or MXFP4 codes stand for."""
    found = [stages.discover(side) for side in (source, other)]
    manifests = [_manifest_of(side) for side in found]
    derived = _derived(found, manifests)
    checkpoints = _read(found, manifests, derived, source.reading)
    sides = [Opened(*side, side[2]) for side in zip(found, manifests, checkpoints, strict=True)]
    for side in sides:
        side.checkpoint.require_masters()
        _check_against_manifests(side, tally)
    if derived is not None and (made := manifests[derived]):
        original, result = sides[1 - derived], sides[derived]
        result.is_result, result.is_direct_result = True, _was_made_from(made, original.discovered)
        if made.source.tag != original.discovered.found.tag:
            tally.notes.append(f"{result.url} was made from the tag {made.source.tag!r}.")
        if result.is_export:
            made = msgspec.structs.replace(made, options=made.options | {"quantize": None}) if plain else made
            _follow_export(original, result, made, hf, tally, base)
        elif made.options.get("dtype"):
            retyped = for_reshape(original.checkpoint, recorded_options(made, Reshape), original.discovered.root)
            original.model = retyped.checkpoint
    for side in sides if plain else ():
        _dequantize(side, tally)
    made = None if derived is None else manifests[derived]
    if made and not _is_export(made):
        into_one_naming(sides, hf or recorded_options(made, Reshape).hf, tally)
    elif not (made and made.options.get("hf")):
        into_one_naming(sides, hf, tally)
    return sides[0], sides[1]


def _dequantize(side: Opened, tally: Tally) -> None:
    config = saved_config(side.checkpoint, side.discovered.root)
    if weights := find_quantized(side.model, config):
        side.model = dequantized(side.model, weights, config, "float32", [])
        tally.notes.append(f"{counted(len(weights), 'weight')} of {side.url} had to be dequantized.")


def _manifest_of(side: stages.Discovered) -> Manifest | None:
    """The manifest of the conversion that wrote this very checkpoint."""
    tag = side.found.tag
    is_file = bool(tag) and side.root.stat(tag) is not None
    manifest = read_manifest(side.root, "" if is_file else tag)
    if (
        manifest is None
        or manifest.verb in ("migrate", "average")
        or (is_file and all(f.path != tag for f in manifest.files))
    ):
        return None
    return manifest


def _is_export(manifest: Manifest | None) -> bool:
    return manifest is not None and manifest.verb == "export"


def _was_made_from(manifest: Manifest | None, side: stages.Discovered) -> bool:
    return manifest is not None and (manifest.source.url, manifest.source.tag) == (side.root.url(), side.found.tag)


def _derived(found: Sequence[stages.Discovered], manifests: Sequence[Manifest | None]) -> int | None:
    """The side that was made from the other, or from a checkpoint like it. None unless exactly one was."""
    if manifests[0] and manifests[1] and manifests[0].fingerprint == manifests[1].fingerprint:
        return None
    sides = [index for index in (0, 1) if _was_made_from(manifests[index], found[1 - index])]
    merges = [index for index, made in enumerate(manifests) if made and made.options.get("merge_lora")]
    if not sides and merges:  # Any other model, such as the base, is compared with the result as it is.
        sides = [index for index in merges if found[1 - index].root.stat(ADAPTER_CONFIG)]
    elif not sides and any(map(_is_export, manifests)):
        exports = (index for index in (0, 1) if _is_export(manifests[index]))
        sides = [index for index in exports if found[1 - index].found.format.shape is not Shape.FILES]
    elif not sides:
        sides = [index for index in (0, 1) if manifests[index]]
    return sides[0] if len(sides) == 1 else None


def recorded_options(manifest: Manifest, kind: Any) -> Any:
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


def _read(
    found: Sequence[stages.Discovered], manifests: Sequence[Manifest | None], derived: int | None, given: Reading
) -> list[Checkpoint]:
    """The user's options are for the original, or else for the first side and for a second side like it.

    What the user leaves out is as in the conversion between them.
    """
    chosen = {key: value for key, value in vars(given).items() if value != getattr(Reading(), key)}
    shared = {key: value for key, value in chosen.items() if key in _SHARED_OPTIONS}
    readings = [_as_written(manifest, shared) for manifest in manifests]
    if derived is not None and (made := manifests[derived]):
        readings[1 - derived] = dataclasses.replace(recorded_options(made, Reading), **chosen)
        if _is_export(made) and not made.options.get("with_optimizer"):
            found[1 - derived].source = dataclasses.replace(found[1 - derived].source, weights_only=True)
        return [_read_with(*pair) for pair in zip(found, readings, strict=True)]
    first = _read_with(found[0], dataclasses.replace(readings[0], **chosen))
    # The second side is like the first if it stores the same keys, which only reading it in the same way can show.
    alike = {key: value for key, value in chosen.items() if key != "tag" and key not in shared}
    if alike and found[0].found.format is found[1].found.format:
        with contextlib.suppress(CheckpointError, UsageError):
            second = _read_with(found[1], dataclasses.replace(readings[1], **alike))
            if all_names(second).keys() == all_names(first).keys():
                return [first, second]
    return [first, _read_with(found[1], readings[1])]


def _as_written(manifest: Manifest | None, shared: dict[str, Any]) -> Reading:
    """How to read the result of a conversion, or a checkpoint that has no manifest."""
    if manifest is None:
        return Reading(**shared)
    if _is_export(manifest):
        return Reading()
    recorded: dict[str, Any] = {
        key: value for key, value in vars(recorded_options(manifest, Reading)).items() if key in _SHARED_OPTIONS
    }
    recorded |= {f"source_{key}": manifest.options.get(key) for key in ("model_prefix", "optimizer_prefix")}
    return Reading(**recorded | shared)


def _read_with(side: stages.Discovered, reading: Reading) -> Checkpoint:
    side.source = dataclasses.replace(side.source, reading=reading)
    return stages.validate(side).checkpoint


def _check_against_manifests(side: Opened, tally: Tally) -> None:
    """Report what a side was written with and no longer has, and what a migration into its root left out."""
    checkpoint, discovered = side.checkpoint, side.discovered
    # With a tag, the user has named one file of an export.
    if side.manifest and side.manifest.options.get("with_optimizer") and not (checkpoint.groups or checkpoint.tag):
        lost = f"{side.url} was exported with the optimizer's state, and no longer has it."
        tally.differences.append(Difference("optimizer", f"{lost} {checkpoint.optimizer_problem or ''}".strip()))
    if discovered.given.url() != side.url and (root := read_manifest(discovered.given, "")):
        absent = (path for path in root.left_out if read_manifest(discovered.given, path) is None)
        tally.skip(absent, f"the migration to {discovered.given.url()} left them out", tensor=True)


def _follow_export(
    original: Opened, export: Opened, made: Manifest, hf: str | None, tally: Tally, base: str | None
) -> None:
    """Make the original's `model` what the export should hold, with the code that wrote the export."""
    options: Export = recorded_options(made, Export)
    source, result = original.discovered, export.discovered
    options = dataclasses.replace(options, model_config=source.source.reading.model_config)
    joined = stages.join(stages.Validated(source, original.checkpoint), other_sources(made, source, result, base))
    checkpoint, source.root = combined(joined, options).model, joined.root
    if options.merge_lora:
        own = original.checkpoint
        tally.notes.append(f"The adapter was merged into {joined.models[-1].url} again for the comparison.")
        tally.skip(["optimizer"] * bool(own.groups), "a merged model holds no optimizer", tensor=True)
        tally.skip(own.state_dict().keys() & own.account.dropped.keys(), "the merge has no use for them", tensor=True)
    for other in joined.members[1:]:
        replicas = differing_replicas(other.checkpoint, other.root, optimizer=False)
        tally.differences += [
            Difference(one.tensor or "", f"In {other.checkpoint.url}, {one.message}") for one in replicas
        ]
    if made.options.get("hf"):
        if not (hf or options.hf):
            raise UsageError(f"{result.root.url()} was exported with a mapping file. Name it again with --hf FILE.")
        options = dataclasses.replace(options, hf=hf or options.hf, model_config=result.root.url("config.json"))
    expected = expected_in(export.checkpoint, checkpoint, options, source.root, result.source.options)
    original.model, original.adapters = expected.model, expected.adapters
    # An export of another checkpoint may have kept a narrower type than this one has.
    if options.dtype or export.is_direct_result:
        writing = WriteOptions(options, NoSettings(), source.source.reading, source.root, result.source.options)
        original.exported_dtype = dataclasses.replace(writing, kept=expected.kept).dtype_of
    left_out: set[str] = set()
    if options.trainable_only or options.include or options.exclude:
        names = all_names(checkpoint)
        kept = all_names(select(checkpoint, options.trainable_only, options.include, options.exclude))
        tally.notes.append(f"The export was filtered, and holds {len(kept):,} of {counted(len(names), 'tensor')}.")
        left_out = set(names.values()) - {names[name] for name in kept}
        tally.skip(left_out, "the export's filters left them out", tensor=True)
    if options.hf:
        mapped = {old for names in expected.model.account.origins.values() for old in names}
        unused = (checkpoint.state_dict().keys() & checkpoint.account.dropped.keys()) - mapped - left_out
        tally.skip(unused, "the export's --hf has no use for them", tensor=True)
    if options.rename or options.hf:
        tally.notes.append(f"Names were mapped as in the export's {'--hf' if options.hf else '--rename'}.")
    if source.source.reading.working_weights:
        tally.notes.append("The working weights were compared, and not the masters.")
