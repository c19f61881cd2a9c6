"""Has a checkpoint's format read it, and warns of the reading options that the format has no use for."""

from collections.abc import Iterable

from shardflow.checkpoint.model import Checkpoint, Sources
from shardflow.containers.read_errors import expecting
from shardflow.formats.options import ReadOptions
from shardflow.formats.protocol import Found
from shardflow.formats.state_dict.param_groups import GivenGroups
from shardflow.options.arguments import StorageOptions
from shardflow.options.errors import flag_for
from shardflow.options.formats import Reading
from shardflow.settings.files import read_settings

#: The fields of `Reading` that only some formats act on. The split options are not here, since a target can use them.
_OPTIONAL = (
    *("source_model_prefix", "source_optimizer_prefix", "tie", "frozen", "buffers"),
    *("working_weights", "per_rank_state", "tp_replicas", "param_groups"),
)


def read_checkpoint(
    found: Found,
    reading: Reading,
    storage_options: StorageOptions,
    sources: Sources | None = None,
    weights_only: bool = False,
) -> Checkpoint:
    """Read every header. `storage_options` are for the files of settings that `reading` names."""
    format, groups = found.format, None
    with expecting(found.root.url(found.tag), f"a {format.name} checkpoint"):
        if reading.param_groups:
            groups = GivenGroups.parse(read_settings(reading.param_groups, "--param-groups", storage_options))
        options = ReadOptions(reading, storage_options, groups, sources, weights_only)
        checkpoint = format.read(found, options)
        if reading.source_model_prefix and "source_model_prefix" not in format.options:
            from shardflow.conversion.other_weights import other_weights

            if other := other_weights(checkpoint, found.root, options):
                return other
    unused = (name for name in _OPTIONAL if name not in format.options)
    warn_of_unused(checkpoint, reading, unused, f"which is in the {format.name} format")
    return checkpoint


def warn_of_unused(checkpoint: Checkpoint, reading: Reading, names: Iterable[str], why: str) -> None:
    """Warn of those options that were given. It is no error, since a sweep gives the same to several formats."""
    given = [flag_for(name) for name in names if getattr(reading, name) != getattr(Reading(), name)]
    if given:
        checkpoint.warnings.append(f"These options have no effect on {checkpoint.url}, {why}: {', '.join(given)}.")
