"""The options of `profile`."""

import re
from collections.abc import Sequence

from shardflow.options import defaults
from shardflow.options.arguments import Address, OptionalAddress, Texts
from shardflow.options.checks import location, one_of, optional, positive, several
from shardflow.options.common import RUNNING, OneOff, ToDestination, Writing
from shardflow.options.errors import refusal
from shardflow.options.fields import declaration, option


def _name_patterns(values: Sequence[str]) -> tuple[str, ...]:
    for pattern in several(values):
        try:
            compiled = re.compile(pattern, re.IGNORECASE)
        except (re.error, TypeError, OverflowError, RecursionError) as error:
            raise refusal(
                "{this} takes a regular expression such as 'my_all_?reduce', not {value!r} ({why}). "
                "It may match any part of a name, so it needs no * around it.",
                value=pattern,
                why=str(error),
            ) from None
        if compiled.search(""):
            raise refusal("{this} {value!r} matches every name. Give a part of the kernel's name.", value=pattern)
    return several(values)


@declaration
class ProfileOptions(OneOff, Writing, ToDestination):
    """The options of `profile`."""

    source: Address = option(
        help="A folder of torch's, Paddle's or Nsight's traces, or one: a path or an fsspec URL.",
        check=location,
        metavar="TRACES",
        noun="The traces' folder",
        kw_only=False,
    )
    definitions: str = option(
        default="wall",
        help="Count a kernel's time when it ran (wall), or as VisualDL does.",
        check=one_of(("wall", "visualdl")),
        metavar="wall|visualdl",
    )
    communication: Texts = option(
        default=(),
        help="Count kernels or host ranges of this name as communication. Repeatable.",
        check=_name_patterns,
        metavar="REGEX",
    )
    baseline: OptionalAddress = option(
        default=None,
        help="Compare with this earlier report.json, or its folder.",
        check=optional(location),
        metavar="REPORT",
    )
    workers: int = option(
        default=defaults.WORKERS, help="Processes that read traces at once.", check=positive, panel=RUNNING
    )
