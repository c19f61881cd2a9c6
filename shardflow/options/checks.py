"""The checks of single options. Each returns the value in one form, or raises a `refusal` about `{this}` option."""

import contextlib
import json
import os
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from decimal import Decimal
from typing import Any, TypeVar

from shardflow.options.arguments import Location
from shardflow.options.credentials import refuse_credentials, refuse_option_as_address
from shardflow.options.errors import OptionError, refusal
from shardflow.options.fields import check_option

T = TypeVar("T")

_SIZE = re.compile(r"(\d+(?:\.\d*)?(?:e\d{1,2})?)\s*(?:([kmgt])(i)?)?b?", re.IGNORECASE)
_RATE = re.compile(r"(.*?\d\.?\s*(?:[kKmMgGtT]i?)?)((?i:bits?|bytes?)|[bB])?\s*(ps|/\s*s|/\s*sec)?")
_UNITS = {"s|secs?|seconds?": 1, "m|mins?|minutes?": 60, "h|hrs?|hours?": 3600, "d|days?": 86400, "w|weeks?": 604800}
_AMOUNT = re.compile(r"(\d{1,9}(?:\.\d+)?)\s*([a-z]*)[\s,]*")
_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}


def optional(check: Callable[[Any], T]) -> Callable[[Any], T | None]:
    return lambda value: None if value is None else check(value)


def at_least(least: int) -> Callable[[int], int]:
    def check(number: int) -> int:
        if type(number) is not int or number < least:
            raise refusal(
                "{this} must be a whole number of at least {least}, not {value!r}.", least=least, value=number
            )
        return number

    return check


positive = at_least(1)


def trimmed(value: str) -> str:
    return str(value).strip()


def lowercase(value: str) -> str:
    return trimmed(value).lower()


def folder_name(value: str) -> str:
    return trimmed(value).rstrip("/")


def one_of(choices: Collection[str]) -> Callable[[str], str]:
    """The refusal keeps `choices` and `value`, from which a config's error suggests the nearest."""

    def check(value: str) -> str:
        if lowercase(value) not in choices:
            values = {"listed": ", ".join(choices), "choices": tuple(choices), "value": value}
            raise refusal("{this} must be one of {listed}, not {value!r}.", **values)
        return lowercase(value)

    return check


def location(value: Location) -> str:
    """Remove the spaces that come from copying an address, unless a folder really has that name."""
    url = os.fspath(value)
    url = url if os.path.lexists(url) else url.strip()
    if not url or "\0" in url:
        raise refusal("{this} must be a path or a URL, not {value!r}.", value=url)
    refuse_credentials(url)
    refuse_option_as_address(url)
    return url


def address(value: Location, side: str, noun: str | None = None) -> str:
    """Check a source or a destination that is not a field of a verb's options. `side` says which it is."""
    return check_option(side, location, value, noun or f"The {side}")


def size(value: int | str) -> int:
    """Bytes in `5GB` (powers of 1000), `512 MiB` (powers of 1024) or a plain number."""
    count = 0
    if match := _SIZE.fullmatch(trimmed(str(value))):
        number, prefix, binary = match.groups()
        power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
        count = int(Decimal(number) * (1024 if binary else 1000) ** power)
    if count < 1:
        raise refusal("{this} must be a positive size such as 5GB or 512MiB, not {value!r}.", value=value)
    return count


def rate(value: int | str) -> int:
    """Bytes per second in `10Gbit/s`, `10Gbps`, `1.25GB/s` or a plain number. `10G` and `10gb/s` could be either."""
    count = 0
    if (match := _RATE.fullmatch(trimmed(str(value)))) and _SIZE.fullmatch(match[1]):
        amount, unit, per = match.groups("")
        in_bits = unit.lower().startswith("bit") or (unit == "b" and (per == "ps" or not amount.islower()))
        in_bytes = unit == "B" or unit.lower().startswith("byte") or (not unit and amount[-1].isdigit())
        with contextlib.suppress(OptionError):
            count = size(amount) // 8 if in_bits else size(amount) if in_bytes else 0
    if count < 1:
        raise refusal(
            "{this} must be a rate in bits or in bytes, such as 10Gbit/s or 500MB/s, not {value!r}.", value=value
        )
    return count


def duration(value: float | str) -> float:
    """Seconds in `90`, `10 min` or `1h30m`."""
    text = lowercase(str(value)).removeprefix("pt")
    amounts = _AMOUNT.findall(text)
    factors = [
        next((factor for names, factor in _UNITS.items() if re.fullmatch(names, unit)), None)
        for unit in (unit or ("s" if len(amounts) == 1 else "") for _, unit in amounts)
    ]
    if not amounts or _AMOUNT.sub("", text) or None in factors:
        raise refusal("{this} must be a time such as 30s, 10m or 1h30m, not {value!r}.", value=value)
    return sum(float(number) * (factor or 0) for (number, _), factor in zip(amounts, factors, strict=True))


def float_type(value: str) -> str:
    """Torch's name for `bf16`, `bfloat16` or `torch.bfloat16`."""
    name = lowercase(value).removeprefix("torch.")
    return name if name in _DTYPES.values() else _DTYPES[one_of(_DTYPES)(name)]


def numbers(values: str | Sequence[int]) -> tuple[int, ...]:
    listed = values if isinstance(values, list | tuple) else re.split(r"[,\s]+", str(values).strip(" ,[]()"))
    if not listed or not all(re.fullmatch("[0-9]{1,9}", str(value)) for value in listed):
        raise refusal("{this} takes whole numbers such as 0,4,8, not {value!r}.", value=values)
    return tuple(map(int, listed))


def several(values: Sequence[str] | None) -> tuple[str, ...]:
    """One string stands for a list of one."""
    return (values,) if isinstance(values, str) else tuple(values or ())


def pairs(values: Sequence[str], form: str) -> list[tuple[str, str]]:
    """Split each value at its last `=`, since a pattern may hold one, as in `(?=...)`."""
    split = [value.rpartition("=") for value in several(values)]
    if wrong := ["".join(parts) for parts in split if not parts[0]]:
        raise refusal("{this} takes {form}, not {value!r}.", form=form, value=wrong[0])
    return [(left, right) for left, _, right in split]


def pattern(value: str) -> str:
    try:
        re.compile(value)
    except re.error as error:
        text = "{this} takes a regular expression, and {value!r} is not one: {why}."
        raise refusal(text, value=value, why=str(error)) from None
    return value


def patterns(values: Sequence[str]) -> tuple[str, ...]:
    return tuple(map(pattern, several(values)))


def mapping(values: Mapping[str, Any] | None) -> dict[str, Any]:
    return dict(values or {})


def json_object(values: Mapping[str, Any] | None) -> dict[str, Any]:
    """A mapping as a manifest will record it."""
    try:
        recorded: dict[str, Any] = json.loads(json.dumps(mapping(values), allow_nan=False))
    except (TypeError, ValueError) as error:
        text = "{this} must map names to values that JSON can hold, because the manifest records them: {why}."
        raise refusal(text, why=str(error)) from None
    return recorded
