"""Sizes and lists as people type and read them."""

import codecs
import json
import re
from collections.abc import Iterable
from typing import Any

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30


def format_size(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.95:
            return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1000
    return f"{size:.1f} TB"


def format_duration(seconds: float) -> str:
    for unit, size in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{max(seconds, 0):.0f} s"


def some(items: Iterable[object], limit: int = 6) -> str:
    """The first few items, and how many follow."""
    names = [str(item) for item in items]
    shown = ", ".join(names[:limit])
    return shown if len(names) <= limit else f"{shown} and {len(names) - limit:,} more"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def natural_key(name: str) -> list[int | str]:
    """Sorts `rank_10` after `rank_9`."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]+)", name))]


def decode_text(data: bytes) -> str:
    """Text as editors and shells save it: UTF-8 with or without a mark, or PowerShell's UTF-16."""
    utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return data.decode("utf-16" if utf16 else "utf-8-sig", errors="replace")


def one_line(text: object) -> str:
    """For a table or a list, where a message of several lines has to fit on one."""
    return " ".join(str(text).splitlines())


def printable(text: str) -> str:
    """Text that UTF-8 can encode. A file's name can hold bytes that are not text."""
    return text.encode(errors="backslashreplace").decode()


def json_object(data: bytes | None) -> dict[str, Any]:
    """Parse a JSON object. The result is empty for a file that is absent or holds something else."""
    try:
        document = json.loads(decode_text(data or b""))
    except ValueError:
        return {}
    return document if isinstance(document, dict) else {}


def as_markdown(text: str) -> str:
    """On one line, and with nothing that is markup. A file's name can even hold bytes that are not text."""
    return re.sub(r"[\\`*_\[\]<>|~&#!]", r"\\\g<0>", " ".join(text.encode(errors="replace").decode().split()))


def format_path(path: Iterable[object]) -> str:
    """A place in nested dicts and lists, as in `groups[0].lr`."""
    return "".join(f".{key}" if isinstance(key, str) else f"[{key!r}]" for key in path).removeprefix(".")
