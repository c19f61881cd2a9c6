"""The options of the verbs that read, convert, copy and check checkpoints."""

from shardflow.options.arguments import Address, OptionalAddress
from shardflow.options.checks import folder_name, location, optional
from shardflow.options.common import BetweenStores, Budgeted, Computing, FromSource, OneOff, ToDestination, Writing
from shardflow.options.errors import refusal
from shardflow.options.fields import declaration, option
from shardflow.options.formats import Export, ReadingValues, ReadingWeights, Reshape


@declaration
class OpenOptions(FromSource, ReadingWeights):
    """The options of `open_checkpoint`."""


@declaration
class InspectOptions(Computing, OpenOptions):
    """The options of `inspect`."""

    stats: bool = option(default=False, help="Read every tensor, for its norm, range, zeros and non-finite values.")


@declaration
class ReadTensorOptions(OpenOptions):
    """The options of `read_tensor`."""

    name: str = option(help="The tensor's name, as an export would have it.", kw_only=False)
    role: str | None = option(default=None, help="`master`, `weight`, or an optimizer state such as `exp_avg`.")


@declaration
class ExportOptions(OneOff, Writing, Budgeted, ToDestination, ReadingWeights, Export):
    """The options of `export`. Those that shape the result are declared in `Export`."""

    def check_together(self) -> None:
        if self.with_optimizer and self.working_weights:
            raise refusal("{working_weights} reads no optimizer files, so it cannot go with {with_optimizer}.")
        if self.with_optimizer and self.quantize:
            raise refusal("{quantize} writes weights that no job can train, so it cannot go with {with_optimizer}.")
        if self.base and not self.merge_lora:
            raise refusal("{base} names the model to merge an adapter into, so it needs {merge_lora}.")
        if self.merge_lora and (self.with_optimizer or self.trainable_only):
            raise refusal(
                "{merge_lora} writes a whole model that no optimizer has trained, so it cannot go with "
                "{with_optimizer} or {trainable_only}."
            )


@declaration
class ReshapeOptions(OneOff, Writing, Budgeted, ToDestination, ReadingValues, Reshape):
    """The options of `reshape`. Those that shape the result are declared in `Reshape`."""

    def check_together(self) -> None:
        self.check_stage_boundaries()


@declaration
class MigrateOptions(OneOff, Writing, Budgeted, ToDestination):
    """The options of `migrate`."""

    source: Address = option(
        help="A checkpoint, or a tree of them: a path or a URL.",
        check=location,
        metavar="SRC",
        noun="The source",
        kw_only=False,
    )
    tag: str | None = option(
        default=None, help="Copy only this folder of SRC.", check=optional(folder_name), metavar="TAG"
    )
    include_incomplete: bool = option(default=False, help="Copy incomplete and damaged checkpoints too, as they are.")


@declaration
class ValidateOptions(OneOff, Budgeted, FromSource, ReadingWeights):
    """The options of `validate`."""

    deep: bool = option(default=False, help="Read every byte: CRCs, replicas, masters against weights, NaN and Inf.")


@declaration
class VerifyOptions(OneOff, Budgeted, BetweenStores, ReadingWeights):
    """The options of `verify`."""

    source: Address = option(
        help="A checkpoint, or a folder that shardflow wrote.",
        check=location,
        metavar="A",
        noun="The source",
        kw_only=False,
    )
    destination: OptionalAddress = option(
        default=None,
        help="A checkpoint to compare it with.",
        check=optional(location),
        metavar="[B]",
        noun="The destination",
        kw_only=False,
    )
    hf: OptionalAddress = option(
        default=None,
        help="The model family, if the two name their tensors differently.",
        check=optional(location),
        metavar="FAMILY|FILE",
        names="file or preset",
    )
    base: OptionalAddress = option(
        default=None,
        help="The base model of a merged adapter, if it has moved.",
        check=optional(location),
        metavar="URL",
    )
    model_config: OptionalAddress = option(
        default=None,
        help="The model config that the conversion was given.",
        check=optional(location),
        metavar="FILE",
        names="file",
    )


@declaration
class DiffOptions(OneOff, Computing, BetweenStores, ReadingWeights):
    """The options of `diff`."""

    source: Address = option(
        help="The earlier checkpoint: a path or a URL.", check=location, metavar="A", noun="The source", kw_only=False
    )
    destination: Address = option(
        help="The later checkpoint.", check=location, metavar="B", noun="The destination", kw_only=False
    )
    hf: OptionalAddress = option(
        default=None,
        help="The model family, if the two name their tensors differently.",
        check=optional(location),
        metavar="FAMILY|FILE",
        names="file or preset",
    )
