"""The options of `average`, and the job that they make."""

import math
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

from shardflow.options import checks
from shardflow.options.arguments import Address, Keywords, Location
from shardflow.options.common import RUNNING, Budgeted, OneOff, Writing
from shardflow.options.errors import refusal
from shardflow.options.fields import Checked, Options, declaration, option, part_of
from shardflow.options.formats import READING, Export, Reading, ReadingWeights
from shardflow.options.jobs import Job, Source
from shardflow.text import counted

_NUMBER = re.compile(r"\+?([0-9]{1,30}\.?[0-9]{0,30}|\.[0-9]{1,30})([eE][-+]?[0-9]{1,2})?|[0-9]{1,9}/[1-9][0-9]{0,8}")
#: float64 holds every whole number up to this one.
_LARGEST_TOTAL = 2**53


def _locations(values: Sequence[Location]) -> tuple[str, ...]:
    """One address stands for a list of one."""
    return tuple(map(checks.location, [values] if isinstance(values, str | os.PathLike) else values))


def _whole_weights(values: str | Sequence[float]) -> tuple[int, ...]:
    """The smallest whole numbers in the same proportion, so that `0.25,0.75` and `1,3` are the same job."""
    listed = re.split(r"\s*[,;:]\s*|\s+", values.strip(" ,[]()")) if isinstance(values, str) else list(map(str, values))
    if not listed or not all(map(_NUMBER.fullmatch, listed)):
        raise refusal("{this} takes numbers that are not negative, such as 1,3, and not {value!r}.", value=values)
    weights = list(map(Fraction, listed))
    if not (total := sum(weights)):
        raise refusal("{this} needs at least one weight above zero.")
    shares = [weight / total for weight in weights]
    scale = min(math.lcm(*(share.denominator for share in shares)), _LARGEST_TOTAL)
    return tuple(round(share * scale) for share in shares)


@declaration
class Average(Export):
    """How to weigh the sources, and how to write their mean. A job has a weight for each source."""

    weights: Checked[str | Sequence[float] | None, tuple[int, ...]] = option(
        default=None,
        help="A weight for each source, oldest first with --last. They are divided by their sum.",
        check=lambda values: () if values is None or values == () else _whole_weights(values),
        metavar="1,3",
    )


@declaration
class AverageOptions(OneOff, Writing, Budgeted, Options, ReadingWeights, Average):
    """The options of `average`. Those that it shares with `export` apply to every source."""

    sources: Checked[Sequence[Location], tuple[str, ...]] = option(
        help="The checkpoints to average, or with --last the folder that holds them: paths or URLs.",
        check=_locations,
        metavar="SRC...",
        noun="A source",
        kw_only=False,
    )
    destination: Address = option(
        help="The folder to write: a path or an fsspec URL.",
        check=checks.location,
        metavar="DST",
        noun="The destination",
        kw_only=False,
    )
    last: int | None = option(
        default=None,
        help="Average the newest N whole checkpoints under SRC.",
        check=checks.optional(checks.positive),
        metavar="N",
    )
    source_options: Keywords = option(
        default=None,
        help="An fsspec option for the source's store.",
        check=checks.mapping,
        metavar="K=V",
        panel=READING,
    )
    destination_options: Keywords = option(
        default=None,
        help="An fsspec option for the destination's store.",
        check=checks.mapping,
        metavar="K=V",
        panel=RUNNING,
    )

    def check_together(self) -> None:
        given = counted(len(self.sources), "source")
        if self.with_optimizer:
            raise refusal("No optimizer's state belongs to an average, so leave {with_optimizer} out.")
        if self.merge_lora or self.base:
            raise refusal("An average takes no {merge_lora} or {base}. Merge each adapter with `export` first.")
        if self.last and len(self.sources) != 1:
            raise refusal("{last} takes the one folder that holds the checkpoints, and not {given}.", given=given)
        if self.last and self.tag:
            raise refusal("{last} and {tag} both choose the checkpoints. Give one of them.")
        if not self.last and len(self.sources) < 2:
            text = "An average takes two or more sources and then the destination, or one folder with {last}."
            raise refusal(text + " This one has {given}.", given=given)
        if self.weights and len(self.weights) != (count := self.last or len(self.sources)):
            text = "{weights} has {weighed} for {wanted}. Give one for each, and the destination after the sources."
            raise refusal(text, weighed=counted(len(self.weights), "number"), wanted=counted(count, "source"))


@dataclass(frozen=True, kw_only=True)
class Averaging(Job):
    """An export of the mean of `source` and `others`."""

    #: With it, `source` is the folder that holds the checkpoints, which are yet to be chosen.
    last: int | None

    @property
    def verb(self) -> str:
        return "average"


def averaging_for(options: AverageOptions) -> Averaging:
    first, *others = options.sources
    source = Source(first, part_of(options, Reading), options.source_options, weights_only=True)
    target = part_of(options, Average, weights=options.weights or (1,) * (options.last or len(options.sources)))
    return part_of(options, Averaging, source=source, others=source.others(others, source.reading), target=target)
