"""The values in cluster files as people type them: bandwidths, lists of GPUs and ranges of hosts."""

import itertools
import math
import re
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

from shardflow.placement.cluster.model import host_name
from shardflow.placement.inputs import MAX_DEVICES

_RATE = re.compile(r"([-+]?[0-9]*\.?[0-9]+(?:[eE][-+]?[0-9]+)?)\s*(?:([MGT])(i?)(B/s|Bps|b/s|bps|bit/s|bit))?")
_RANGE = re.compile(r"([0-9]{1,9})(?:-([0-9]{1,9}))?")
_HOST_NUMBERS = re.compile(r"\[([0-9][0-9, -]*)\]")
_HOST_PATTERN = re.compile(rf"([\w.-]|{_HOST_NUMBERS.pattern})+")
_BETWEEN_HOSTS = re.compile(r",(?![0-9, -]*\])")


def gigabytes_per_second(value: Any) -> float:
    """A plain number is GB/s. Networks are sold in bits, so `200 Gb/s` is 25."""
    match = _RATE.fullmatch(str(value).strip())
    if not match:
        raise ValueError(f"a bandwidth is a number of GB/s, or text such as '25 GB/s' or '200 Gb/s', not {value!r}")
    number, prefix, binary, unit = match.groups()
    rate = float(number)
    if prefix:
        rate *= (1024 if binary else 1000) ** ("MGT".index(prefix) + 2) / (1e9 if unit.startswith("B") else 8e9)
    if not (math.isfinite(rate) and rate >= 1e-9):
        raise ValueError(f"a bandwidth must be above zero, not {value!r}")
    return rate


def _ranges(text: str) -> list[tuple[range, int]]:
    """Each range in `0,2,4-7`, and the number of digits that it is written with."""
    found = []
    for part in re.split(r"[,\s]+", re.sub(r"\s*-\s*", "-", text.strip(" ,[]"))):
        match = _RANGE.fullmatch(part)
        numbers = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
        if not (match and 0 < len(numbers) <= MAX_DEVICES):
            raise ValueError(f"expected numbers such as 0,1 or 4-7, not {text!r}")
        found.append((numbers, len(match[1])))
    return found


def local_ids(value: Any) -> frozenset[int]:
    text = ",".join(map(str, value)) if isinstance(value, list | tuple) else "" if value is None else str(value)
    return frozenset(number for numbers, _ in _ranges(text) for number in numbers) if text.strip() else frozenset()


def expand_hosts(name: str) -> list[str]:
    """`gpu[08-10,12],rack[1-2]-n[1-4],login`, as SLURM prints a list. Any other name stands for itself."""
    patterns = [pattern.strip() for pattern in _BETWEEN_HOSTS.split(name)]
    if not all(map(_HOST_PATTERN.fullmatch, patterns)):
        patterns = [name]
    hosts: list[str] = []
    for pattern in patterns:
        parts = [
            [f"{number:0{width}}" for numbers, width in _ranges(part) for number in numbers] if index % 2 else [part]
            for index, part in enumerate(_HOST_NUMBERS.split(pattern))
        ]
        if len(hosts) + math.prod(map(len, parts)) > MAX_DEVICES:
            raise ValueError(f"at most {MAX_DEVICES:,} GPUs can be searched")
        hosts += map("".join, itertools.product(*parts))
    return hosts


Rate = Annotated[float, BeforeValidator(gigabytes_per_second)]
LocalIds = Annotated[frozenset[int], BeforeValidator(local_ids)]
HostName = Annotated[str, AfterValidator(host_name)]
Port = Annotated[int, Field(ge=1, le=65535)]
