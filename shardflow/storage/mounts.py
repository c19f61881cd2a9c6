"""The system's table of mounted file systems. Only Linux has one that is read here."""

import os
import re
from collections.abc import Sequence
from typing import NamedTuple

from shardflow.storage.base import is_within

MOUNT_TABLE = "/proc/self/mountinfo"
_BUCKET_DRIVERS = {"blobfuse", "blobfuse2", "gcsfuse", "geesefs", "goofys", "mountpoint-s3", "rclone", "s3fs"}


class Mount(NamedTuple):
    #: "major:minor". All mounts of one file system have the same.
    device: str
    #: The folder of that file system which appears at `point`. It is "/" except in a bind mount.
    root: str
    point: str
    type: str
    source: str

    @property
    def is_bucket(self) -> bool:
        """A FUSE mount that names no driver counts too, since several bucket drivers mount like that."""
        kind, _, driver = self.type.partition(".")
        return kind == "fuse" and (not driver or driver in _BUCKET_DRIVERS)

    @property
    def is_local(self) -> bool:
        return self.type in ("btrfs", "ext4", "overlay", "tmpfs", "xfs", "zfs")

    @property
    def can_rename(self) -> bool:
        return not (self.is_bucket and "mountpoint-s3" in (self.source, self.type.removeprefix("fuse.")))


def read_mounts() -> list[Mount]:
    """The mounts that a path can lead to, without those that another mount covers."""
    try:
        with open(MOUNT_TABLE, "rb") as table:
            rows = [[_unescape(field) for field in line.rstrip(b"\n").split(b" ")] for line in table]
    except OSError:
        return []
    # A row is: id, parent's id, device, root, point, options, any number of tags, "-", type, source, options.
    mounts = {row[0]: Mount(row[2], row[3], row[4], *row[row.index("-", 6) + 1 :][:2]) for row in rows}
    parents = {row[0]: row[1] for row in rows if row[1] != row[0]}
    places = {(parent, mounts[key].point) for key, parent in parents.items()}

    def is_reached(key: str) -> bool:
        parent, folder = parents.get(key), mounts[key].point
        while parent is not None and folder != os.path.dirname(folder):
            folder = os.path.dirname(folder)
            if folder != "/" and (parent, folder) in places:
                return False
        return parent is None or parent not in mounts or is_reached(parent)

    return [mount for key, mount in mounts.items() if is_reached(key) and (key, mount.point) not in places]


def _unescape(field: bytes) -> str:
    return os.fsdecode(re.sub(rb"\\([0-3][0-7]{2})", lambda code: bytes([int(code[1], 8)]), field))


def mount_of(real_path: str, mounts: Sequence[Mount] | None = None) -> Mount | None:
    """The mount that holds a path, which has no links in it and need not exist. `mounts` is from `read_mounts`."""
    holding = [mount for mount in (read_mounts() if mounts is None else mounts) if is_within(real_path, mount.point)]
    return max(reversed(holding), key=lambda mount: len(mount.point), default=None)
