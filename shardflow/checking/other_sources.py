"""The further sources of a computed result, such as a LoRA adapter's base, which `verify` has to read as well."""

from dataclasses import replace
from urllib.parse import urlsplit

from shardflow.conversion.stages import Discovered
from shardflow.errors import UsageError
from shardflow.options.jobs import Source
from shardflow.storage import addresses
from shardflow.transfer.publishing.manifest import Manifest

#: A URL of one of these names no host. The user's own storage options and environment choose the service.
_SERVICES = ("s3", "gs", "hf")
_RUN_AGAIN = "Run the command that wrote it again: it reports `unchanged` if the result is whole and up to date."


def other_sources(made: Manifest, source: Discovered, result: Discovered, base: str | None = None) -> list[Source]:
    """Return the sources that the manifest of `result` names after `source`. It never chooses a host to contact.

    `base` is the user's, and takes the place of a merge's.
    """
    if base and made.options.get("base"):
        return list(source.source.others([base]))
    urls = [addresses.join(one.url, one.tag) if one.tag else one.url for one in made.other_sources]
    named = {urlsplit(side.root.url())[:2]: side.source for side in (result, source)}
    found = []
    for url, other in zip(urls, source.source.others(urls), strict=True):
        place = urlsplit(url)[:2]
        if "::" in url or not (url.startswith("/") or place[0] in _SERVICES or place in named):
            raise UsageError(
                f"{result.root.url()} was also computed from {url}, and a manifest cannot choose a host to contact. "
                + ("Name it with --base." if made.options.get("base") else _RUN_AGAIN)
            )
        alike = (side for (scheme, _), side in named.items() if scheme == place[0])
        found.append(other if other.options else replace(other, options=next(alike, other).options))
    return found
