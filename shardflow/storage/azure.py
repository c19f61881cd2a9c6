"""Azure Blob Storage: adlfs's client, used directly for pinned reads, conditions and uploads in blocks.

Removing a blob drops the blocks that wait under its name. So an upload goes to a hidden blob, which the
service then copies into place.
"""

import base64
import contextlib
import posixpath
import struct
import time
from collections.abc import Mapping, Sequence
from typing import Any

import aiohttp
from azure.core import MatchConditions
from azure.core.exceptions import HttpResponseError, ResourceNotFoundError, ServiceRequestError, ServiceResponseError
from azure.core.pipeline.transport import HttpRequest
from azure.storage.blob import BlobBlock, BlobProperties, StandardBlobTier
from fsspec.asyn import sync
from zlib_ng import zlib_ng

from shardflow.errors import StorageError, UsageError
from shardflow.storage.base import Entry, FinishedPart, Listing, Pinned, StoredPart, takes_storage_class
from shardflow.storage.cloud import Body, CloudStore, fill, md5_of
from shardflow.storage.secrets import Secrets

_COPY_POLL_S = 0.5
_PASSING_STATUSES = (408, 429, 500, 502, 503, 504)
_FAILED_CONDITIONS = ("ConditionNotMet", "TargetConditionNotMet", "BlobAlreadyExists", "BlobNotFound")


def _block_id(number: int, crc: int) -> str:
    """A block that waits cannot be read, so its id holds its CRC32.

    A blob's ids must be equally long. These have eight characters, like the decimal ids of older releases.
    """
    return base64.urlsafe_b64encode(struct.pack(">HI", number, crc)).decode()


def _condition(expected: Pinned | None) -> dict[str, Any]:
    if expected is None:
        return {"match_condition": MatchConditions.IfMissing}
    return {"etag": f'"{expected.version}"', "match_condition": MatchConditions.IfNotModified}


def _is_folder(blob: Any) -> bool:
    """Data Lake Storage shows a folder as an empty blob with this mark."""
    return str((blob.metadata or {}).get("hdi_isfolder")).lower() == "true"


class AzureStore(CloudStore):
    service = "azure"
    max_parts = 50_000

    def __init__(self, url: str, root: str, filesystem: Any, secrets: Secrets, storing: Mapping[str, Any]) -> None:
        scheme, _, rest = url.partition("://")
        super().__init__(f"{scheme}://", root, filesystem, secrets)
        self._account = "".join(rest.partition("/")[0].partition("@")[1:])
        if storing.get("kms_key"):
            raise UsageError("Azure takes no kms_key. Set the container's default encryption scope.")
        tiers = {tier.value.lower(): tier for tier in StandardBlobTier}
        wanted = str(storing.get("storage_class") or "").lower()
        if wanted and wanted not in tiers:
            raise UsageError(f"On Azure, storage_class must be one of {', '.join(tiers)}, not {wanted!r}.")
        self._tier, self._tier_accepted = tiers.get(wanted), False

    def url(self, path: str = "") -> str:
        container, slash, key = self.full_path(path).partition("/")
        return f"{self.scheme}{container}{self._account}{slash}{key}"

    def _blob(self, path: str) -> Any:
        return self._fs.service_client.get_blob_client(*self.full_path(path).split("/", 1))

    def _ask(self, path: str, operation: str, *arguments: Any, **options: Any) -> Any:
        return sync(self._fs.loop, getattr(self._blob(path), operation), *arguments, **options)

    def _may_pass(self, error: Exception) -> bool:
        if isinstance(error, HttpResponseError):
            return error.status_code in (None, *_PASSING_STATUSES) or getattr(error, "error_code", "") == "Md5Mismatch"
        return isinstance(error, ServiceRequestError | ServiceResponseError | aiohttp.ClientError | TimeoutError)

    def _change(self, path: str, operation: str, *arguments: Any, **options: Any) -> Any:
        return self._retried(lambda: self._ask(path, operation, *arguments, retry_total=0, **options), changes=True)

    def _change_if(self, expected: Pinned | None, path: str, operation: str, *arguments: Any, **options: Any) -> Any:
        """The reply, or None if the blob is not in the expected version."""
        try:
            return self._change(path, operation, *arguments, **_condition(expected), **options) or {}
        except HttpResponseError as error:
            if getattr(error, "error_code", "") in _FAILED_CONDITIONS:
                return None
            raise

    def _properties(self, path: str) -> Any:
        """None when there is no such blob."""
        with self._explained("read", path), contextlib.suppress(ResourceNotFoundError):
            if "/" in self.full_path(path):
                return self._ask(path, "get_blob_properties")
        return None

    @staticmethod
    def _as_entry(path: str, blob: Any) -> Entry:
        tier = str(getattr(blob.blob_tier, "value", blob.blob_tier) or "")
        return Entry(path, blob.size, blob.etag.strip('"'), blob.last_modified.timestamp(), tier)

    def is_archived(self, file: Entry) -> bool:
        return file.tier == "Archive"

    def list_folder(self, folder: str = "") -> Listing:
        container, _, key = self.full_path(folder).partition("/")
        prefix, listing = f"{key}/".lstrip("/"), Listing()

        async def children() -> list[Any]:
            client = self._fs.service_client.get_container_client(container)
            return [item async for item in client.walk_blobs(prefix or None, include=["metadata"])]

        with self._explained("list", folder):
            for item in sync(self._fs.loop, children):
                name = item.name[len(prefix) :].rstrip("/")
                if name and not isinstance(item, BlobProperties):
                    listing.folders.append(name)
                elif name and not _is_folder(item):
                    listing.files[name] = self._as_entry(posixpath.join(folder, name), item)
                elif not name and item.name != prefix:
                    listing.others.append("/")
        return listing

    def stat(self, path: str) -> Entry | None:
        blob = self._properties(path)
        return None if blob is None or _is_folder(blob) else self._as_entry(path, blob)

    async def _download(self, file: Pinned, offset: int, buffer: memoryview) -> bool:
        blob, span = self._blob(file.path), f"bytes={offset}-{offset + len(buffer) - 1}"
        headers = {"x-ms-version": blob.api_version, "x-ms-range": span, "If-Match": f'"{file.version}"'}
        sent = await blob._pipeline.run(HttpRequest("GET", blob.url, headers), stream=True, retry_total=0)
        reply = sent.http_response
        async with reply.internal_response:
            if reply.status_code in (200, 206):
                return await fill(buffer, reply.internal_response)
            if reply.status_code not in (404, 412, 416):
                await reply.load_body()
                raise HttpResponseError(response=reply)
        return False

    def _put_if(self, path: str, data: bytes, expected: Entry | None) -> bool:
        with self._explained("write", path):
            reply = self._change_if(expected, path, "upload_blob", data, overwrite=True, validate_content=True)
        return reply is not None

    def _delete_if(self, file: Entry) -> bool:
        with self._explained("remove", file.path):
            return self._change_if(file, file.path, "delete_blob") is not None

    def prune(self, folder: str) -> None:
        """Only Data Lake Storage keeps empty folders, and it refuses to delete one that holds anything."""
        with contextlib.suppress(StorageError):
            blob = self._properties(folder)
            if blob is not None and _is_folder(blob) and self.list_folder(folder) == Listing():
                self._delete_if(self._as_entry(folder, blob))

    def _hidden(self, path: str, upload: str) -> str:
        return f"{self._staging(path)}/{upload}"

    def put_part(self, path: str, upload: str, index: int, offset: int, data: memoryview) -> StoredPart:
        if not len(data):  # A block cannot be empty.
            return StoredPart(checked=True)
        block, headers = _block_id(index, zlib_ng.crc32(data)), {"Content-MD5": md5_of(data)}
        with self._explained("write", path), contextlib.closing(Body(data)) as body:
            self._change(self._hidden(path, upload), "stage_block", block, body, len(data), headers=headers)
        return StoredPart(block, checked=True)

    def _blocks(self, hidden: str) -> tuple[dict[str, int], dict[str, int]]:
        """The sizes by id of the blocks that make up a blob, in order, and of those that wait under its name."""
        with self._explained("read", hidden), contextlib.suppress(ResourceNotFoundError):
            committed, waiting = self._ask(hidden, "get_block_list", "all")
            return {block.id: block.size for block in committed}, {block.id: block.size for block in waiting}
        return {}, {}

    def sound_parts(self, path: str, upload: str, parts: Sequence[FinishedPart]) -> set[int]:
        """The service drops blocks that have waited for a week, and keeps the hidden blob."""
        committed, waiting = self._blocks(self._hidden(path, upload))
        sizes = committed | waiting | {"": 0}
        return {
            part.number
            for part in parts
            if sizes.get(part.token) == part.size
            and (part.crc is None or part.token in ("", f"{part.number:08d}", _block_id(part.number, part.crc)))
        }

    def _try_tier(self, path: str, upload: str) -> None:
        """The hidden blob cannot take the tier: it would be billed for a minimum time, and in Archive be unreadable."""
        if self._tier and takes_storage_class(path) and not self._tier_accepted:
            trial = f"{self._hidden(path, upload)}.tier"
            self._change_if(None, trial, "upload_blob", b"", overwrite=True, standard_blob_tier=self._tier)
            self._tier_accepted = True

    def _assemble(self, path: str, upload: str, tokens: Sequence[str]) -> Entry:
        hidden, wanted = self._hidden(path, upload), [token for token in tokens if token]
        before, (committed, waiting) = self.stat(hidden), self._blocks(hidden)
        sizes = committed | waiting
        if before is None or not sizes.keys() >= set(wanted):
            raise self._lost(path)
        self._try_tier(path, upload)
        size = sum(sizes[block] for block in wanted)
        if list(committed) == wanted and before.size == size and waiting.keys().isdisjoint(wanted):
            return before
        reply = self._change_if(before, hidden, "commit_block_list", [BlobBlock(block) for block in wanted])
        whole = self.stat(hidden)
        # A retry meets its own first try when only the reply was lost.
        if whole is None or whole.size != size or (reply is None and list(self._blocks(hidden)[0]) != wanted):
            raise self._lost(path)
        return whole

    def _publish(self, path: str, upload: str, whole: Entry) -> None:
        if self._properties(path) is None:
            options = {f"source_{name}": value for name, value in _condition(whole).items()}
            options["standard_blob_tier"] = self._tier if takes_storage_class(path) else None
            reply = self._change_if(None, path, "start_copy_from_url", self._blob(whole.path).url, **options)
            if reply and reply["copy_status"] == "success":
                return
        while (blob := self._properties(path)) is not None:
            if upload not in (blob.copy.source or ""):
                raise self.occupied(path)
            if blob.copy.status == "success":
                return
            if blob.copy.status != "pending":
                self._delete_if(self._as_entry(path, blob))
                break
            time.sleep(_COPY_POLL_S)
        raise StorageError(f"Cannot write {self.url(path)}: the service's copy failed. Run the same command again.")
