"""What a path or URL that a user wrote means. It needs only the standard library, since `notify` uses it.

file:///x, file://localhost/x, file:/x /x file://./x, file://~/x, file://name the path after `file://` file://folder/x
the same if `folder` exists, and otherwise refused as another host s3:/bucket, simplecache::s3://bucket refused, unless
a folder has that name
"""

import os
import posixpath
import re

from shardflow.errors import StorageError

_SCHEME = r"[A-Za-z][A-Za-z0-9+._-]*"
_URL = re.compile(rf"{_SCHEME}://")
_FILE_URL = re.compile(r"(?:file|local):(?://([^/]*))?(/.*)?", re.DOTALL | re.IGNORECASE)
_CHAINED = re.compile(rf"(simple|file|block)cache::|{_SCHEME}::([/~.]|.*:/)", re.DOTALL)
_LACKS_A_SLASH = re.compile(rf"{_SCHEME}:/|(s3a?|gs|gcs|az|abfss?):", re.IGNORECASE)


def local_path(address: str) -> str | None:
    """The path that an address names, or None for another store's URL. A mistyped URL is refused."""
    if ":/" in address and (match := _FILE_URL.fullmatch(address)):
        return _path_in_file_url(address, match[1] or "", match[2] or "")
    if _URL.match(address):
        return None
    if _CHAINED.match(address) and not os.path.lexists(address):
        raise StorageError(
            f"{address} is a chained URL, which shardflow does not open. Give the store's own URL, as in "
            "s3://bucket/run. If it is a folder's name, put ./ before it."
        )
    if _LACKS_A_SLASH.match(address) and not os.path.lexists(address):
        raise StorageError(
            f"{address} is not a URL: write two slashes after the colon, as in s3://bucket/run. "
            "If it is a folder's name, put ./ before it."
        )
    return address


def _path_in_file_url(url: str, host: str, path: str) -> str:
    if not host or (path and host.lower() == "localhost"):
        return path
    if host.startswith("~") or not path.strip("/") or os.path.isdir(host):
        return host + path
    raise StorageError(
        f"{url} names the host {host}, and a file URL can only name this one. "
        f"Write /{host}{path} for an absolute path, or ./{host}{path} for a relative one."
    )


def absolute_path(path: str) -> str:
    """Links stay as they are written, except that `LINK/..` is the folder above the link's target."""
    path = os.path.expanduser(path)
    plain = os.path.abspath(path)
    above, found, below = f"/{path}/".rpartition("/../")
    if not found or os.path.realpath(plain) == os.path.realpath(path):
        return plain
    return os.path.normpath(os.path.join(os.path.realpath(f"{above}/.."[1:]), below.lstrip("/")))


def _unmistakable(path: str) -> str:
    return f"./{path}" if ":" in path.partition("/")[0] else path


def _cut_at_archive(url: str) -> tuple[str, str]:
    """In `zip://inner::/path.zip` the path is at the front. Anywhere else `::` is part of a name."""
    front, mark, archive = url.partition("::")
    return (url, "") if re.match(r"(?i)s3a?://", url) else (front, mark + archive)


def join(address: str, path: str) -> str:
    """The address of a relative path under a folder."""
    if (folder := local_path(address)) is not None:
        return _unmistakable(posixpath.join(folder, path))
    front, archive = _cut_at_archive(address)
    return posixpath.join(front, path) + archive


def split(address: str) -> tuple[str, str]:
    """The address of the folder above, and the name in it. A bucket or a host has no name, and is its own folder."""
    if (path := local_path(address)) is not None:
        folder, name = posixpath.split(os.path.expanduser(path))
        return _unmistakable(folder), name
    front, archive = _cut_at_archive(address)
    scheme, _, path = front.partition("://")
    if "/" not in path and not archive and scheme.lower() != "memory":
        return address, ""
    folder, name = posixpath.split(path)
    return f"{scheme}://{folder}{archive}", name


def seen_from(folder: str, address: str) -> str:
    """What an address means in a file that lies in `folder`: a plain relative path starts there."""
    address = os.path.expanduser(address)
    return join(folder, address) if local_path(address) == address and not os.path.isabs(address) else address
