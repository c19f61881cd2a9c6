"""`verify SRC DST` where DST is an average: the mean is computed again, from all the sources in DST's manifest."""

from dataclasses import replace

from msgspec import structs

from shardflow.checking.opening import Opened, recorded_options
from shardflow.checking.other_sources import other_sources
from shardflow.checking.report import Difference, Tally
from shardflow.conversion import stages
from shardflow.conversion.averaging import averaged
from shardflow.conversion.model_config import CONFIG
from shardflow.conversion.replicas import differing_replicas
from shardflow.errors import CheckpointError, UsageError
from shardflow.options.averaging import Average
from shardflow.options.formats import Reading
from shardflow.options.jobs import Source
from shardflow.storage import addresses
from shardflow.storage.base import is_within
from shardflow.storage.urls import open_store
from shardflow.text import some
from shardflow.transfer.publishing.manifest import Manifest, ManifestSource, read_manifest


def open_average(source: Source, other: Source, hf: str | None, tally: Tally) -> tuple[Opened, Opened] | None:
    """Return None unless one side is an average, and the other is one of its sources or a folder that holds one."""
    for named, result in ((source, other), (other, source)):
        made = read_manifest(open_store(result.url, result.options), "")
        if made is None or made.verb != "average":
            continue
        place = open_store(named.url, named.options).url((named.reading.tag or "").removesuffix("latest"))
        urls = [addresses.join(one.url, one.tag) if one.tag else one.url for one in made.sources]
        if known := [url for url in urls if is_within(url, place.rstrip("/"))]:
            first = Source(known[0], replace(source.reading, tag=None), named.options)
            sides = _open(made, first, replace(result, reading=Reading()), hf, tally)
            sides[0].title = f"[the mean of {some(urls)}]"
            return sides if named is source else sides[::-1]
        tally.notes.append(f"{result.url} is compared as it is. It is the mean of {some(urls, 20)}.")
    return None


def _as_read(source: Source, recorded: ManifestSource, reading: Reading) -> Source:
    """A tag is read through its root, where its config may lie. A single file is read by its own path."""
    if not recorded.tag or any(file.path == recorded.tag for file in recorded.files):
        return replace(source, reading=reading)
    return replace(source, url=recorded.url, reading=replace(reading, tag=recorded.tag))


def _open(made: Manifest, named: Source, written: Source, hf: str | None, tally: Tally) -> tuple[Opened, Opened]:
    """`named` is the source that the user gave, with the options for reading every source."""
    found, options = stages.discover(written), recorded_options(made, Average)
    result = stages.validate(found).checkpoint
    if len(options.weights) != len(made.sources) or min(options.weights) < 0 or not any(options.weights):
        raise CheckpointError(f"The manifest of {result.url} is damaged: its weights do not fit its sources.")
    if made.options.get("hf") and not (hf or options.hf):
        raise UsageError(f"{result.url} was averaged with a mapping file. Name it again with --hf FILE.")
    options = replace(options, model_config=named.reading.model_config)
    if made.options.get("model_config") and not options.model_config and result.side_file(CONFIG):
        options = replace(options, model_config=found.root.url(CONFIG))

    chosen = {key: value for key, value in vars(named.reading).items() if value != getattr(Reading(), key)}
    reading = replace(recorded_options(made, Reading), **chosen | {"tag": None})
    every = other_sources(structs.replace(made, other_sources=made.sources), stages.discover(named), found)
    first, *others = (_as_read(one, recorded, reading) for one, recorded in zip(every, made.sources, strict=True))
    validated = stages.validate(stages.discover(first))
    joined = stages.join(validated, others)
    mean = averaged(joined, replace(options, hf=hf or options.hf))
    validated.discovered.root = joined.root

    for checkpoint, root in ((member.checkpoint, member.root) for member in joined.members[1:]):
        for one in differing_replicas(checkpoint, root, optimizer=False):
            tally.differences.append(Difference(one.tensor or "", f"In {checkpoint.url}, {one.message}"))
    for checkpoint in (member.checkpoint for member in joined.members):
        tally.skip(["optimizer"] * bool(checkpoint.groups), "an average holds no optimizer", tensor=True)
    own, used = validated.checkpoint, {old for names in mean.model.account.origins.values() for old in names}
    left_out = (own.state_dict().keys() & own.account.dropped.keys()) - used
    tally.skip(left_out, "the average's filters or --hf left them out", tensor=True)
    original = Opened(validated.discovered, None, own, mean.model, adapters=mean.adapters)
    original.exported_dtype = lambda tensor: tensor.dtype
    return original, Opened(found, made, result, result, is_result=True, is_direct_result=True)
