"""Links shardflow's runtime dependencies, and nothing else, from this environment into another's site-packages.

Installing them again would take minutes. pip then finds them satisfied, and an undeclared import still fails.
"""

import sys
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

target, waiting, seen = Path(sys.argv[1]), [("shardflow", "")], set()
while waiting:
    name, extra = waiting.pop()
    for requirement in map(Requirement, metadata.requires(name) or ()):
        if not requirement.marker or requirement.marker.evaluate({"extra": extra}):
            wanted = {(canonicalize_name(requirement.name), option) for option in ("", *requirement.extras)}
            waiting += wanted - seen
            seen |= wanted
for distribution in map(metadata.distribution, {name for name, _ in seen}):
    for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
        if not (target / top).exists():
            (target / top).symlink_to(distribution.locate_file(top))
