"""The checkpoints under a root that a sweep looks at, and the globs that choose among them."""

import re
from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase

from shardflow.formats.candidate import Candidate
from shardflow.formats.search import search
from shardflow.storage.base import Store


def find_candidates(
    root: Store, only: str = "", excluded: Collection[str] = (), include: Collection[str] = ()
) -> tuple[list[list[Candidate]], dict[str, str]]:
    """What `search` finds, less the folders of weights among a run's checkpoints, unless `include` names one."""
    runs, unreadable = search(root, only, excluded)
    kept = ([one for one in run if one.is_file or not one.is_export or _names(include, one.path)] for run in runs)
    return list(filter(None, kept)), unreadable


def matches(globs: Iterable[str], path: str) -> bool:
    """Whether a glob names the path or a folder above it."""
    parts = path.split("/")
    return any(_names(globs, "/".join(parts[:length])) for length in range(1, len(parts) + 1))


def may_match_under(globs: Iterable[str], folder: str) -> bool:
    """False where every glob begins with another path."""
    for glob in (glob.strip().rstrip("/") for glob in globs):
        fixed = re.split(r"[*?\[]", glob.removeprefix("./").lstrip("/"))[0]
        if "/" not in glob or folder.startswith(fixed) or fixed.startswith(f"{folder}/"):
            return True
    return False


def _names(globs: Iterable[str], path: str) -> bool:
    """As in .gitignore, a glob with a `/` is a path from the root, and any other is a name at any depth."""
    for glob in (glob.strip().rstrip("/") for glob in globs):
        subject = path if "/" in glob else path.rpartition("/")[2]
        pattern = glob.removeprefix("./").lstrip("/")
        if fnmatchcase(subject, pattern) or fnmatchcase(subject, pattern.replace("**/", "")):
            return True
    return False
