"""S3 and compatible stores: pinned reads, multipart uploads, and copies on the server."""

import contextlib
import functools
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import botocore.exceptions

from shardflow.errors import CheckpointError, StorageError
from shardflow.storage.base import Entry, FinishedPart, Listing, Pinned, Store, StoredPart, takes_storage_class
from shardflow.storage.bucket_names import naming_advice
from shardflow.storage.s3_checksums import SENDS, Checksums, Reply, arrives_damaged, multipart_etag, part_agrees
from shardflow.storage.s3_client import Refused, S3Client
from shardflow.storage.s3_conditions import Condition, Unmet
from shardflow.storage.s3_wire import Body, fill
from shardflow.text import MIB

Value = TypeVar("Value")

_COLD_CLASSES = ("GLACIER", "DEEP_ARCHIVE", "INTELLIGENT_TIERING")
#: How the names of S3 Express's directory buckets end, and those of their access points.
_DIRECTORY_BUCKET = ("--x-s3", "--xa-s3")
_AWS_ENDPOINT = re.compile(r"\.amazonaws\.com(\.cn)?(:\d+)?/?$")


@dataclass
class _Learned:
    """What this process has found out about one bucket."""

    takes_name: bool = False
    checksums: dict[str, Checksums] = field(default_factory=dict)
    lacking_conditions: set[str] = field(default_factory=set)
    removed_keys: set[str] = field(default_factory=set)
    #: Whether the ETag of a completed upload has turned out not to follow from its parts' ETags.
    opaque_etags: bool = False


@contextlib.contextmanager
def _unless_absent() -> Iterator[None]:
    try:
        yield
    except Refused as refusal:
        if refusal.status != 404:
            raise


class S3Store(Store):
    """Beside s3fs's options it takes `kms_key` and `storage_class`."""

    min_part_bytes = 5 * MIB

    def __init__(self, root: str, options: Mapping[str, Any]) -> None:
        super().__init__("s3://", root)
        options = dict(options)
        extra = dict(options.get("s3_additional_kwargs") or {})
        if kms_key := options.pop("kms_key", None):
            extra |= {"ServerSideEncryption": "aws:kms", "SSEKMSKeyId": str(kms_key)}
        # Only data gets the class: run state and manifests must stay readable, and cost little to remove.
        storage_class = options.pop("storage_class", None) or extra.pop("StorageClass", None)
        self._class = {"StorageClass": str(storage_class).upper()} if storage_class else {}
        self._client = S3Client({**options, "s3_additional_kwargs": extra})
        self._refused_copies: set[str] = set()
        self._buckets: dict[str, _Learned] = defaultdict(_Learned)

    @property
    def _bucket(self) -> str:
        return self.root.partition("/")[0]

    @property
    def _learned(self) -> _Learned:
        return self._buckets[self._bucket]

    @property
    def _is_directory_bucket(self) -> bool:
        return self._bucket.endswith(_DIRECTORY_BUCKET)

    def _key(self, path: str) -> str:
        """`s3://bucket//run` is `s3://bucket/run`. Further in, a double slash is part of the key."""
        return self.full_path(path).partition("/")[2].lstrip("/")

    def real_path(self, path: str = "") -> str:
        return f"{self._bucket}/{key}" if (key := self._key(path)) else self._bucket

    def _send(self, operation: str, **fields: Any) -> Any:
        return self._client.call(operation, self._bucket, **fields)

    def _retried(self, action: str, path: str, request: Callable[[], Value]) -> Value:
        return self._client.retried(f"Cannot {action} {self.url(path)}", self._bucket, request)

    def _call(self, action: str, path: str, operation: str, **fields: Any) -> Any:
        return self._retried(action, path, lambda: self._send(operation, Key=self._key(path), **fields))

    def _try_change(self, path: str, operation: str, **fields: Any) -> Any:
        self._guard()
        return self._send(operation, Key=self._key(path), **fields)

    def _try_on_wire(self, path: str, operation: str, data: memoryview | None = None, **fields: Any) -> Reply:
        """For PUT and DELETE, which the client would repeat by itself after a closed connection, past the guard."""
        with Body(data or memoryview(b"")) as body:
            fields |= {"Key": self._key(path)} if data is None else {"Key": self._key(path), "Body": body}
            headers = self._client.transfer(operation, self._bucket, data, self._guard, **fields).headers
        return Reply(headers.get("ETag", ""), headers.get("x-amz-checksum-crc32"))

    def _drop(self, path: str, operation: str, **fields: Any) -> None:
        with _unless_absent():
            self._retried("remove", path, lambda: self._try_on_wire(path, operation, **fields))

    def _condition(self, path: str, seen: Entry | None) -> Condition:
        return Condition(seen, lambda: self.stat(path), self._guard)

    def _checksums(self, operation: str) -> Checksums:
        fresh = Checksums(self._client.settings(self._bucket).sends_crc, takes_md5=not self._is_directory_bucket)
        return self._learned.checksums.setdefault(operation, fresh)

    def list_folder(self, folder: str = "") -> Listing:
        prefix = (self._key(folder) + "/").lstrip("/")
        fields = {"Prefix": prefix, "Delimiter": "/"}
        listing = Listing()
        while True:
            page = self._retried("list", folder, lambda: self._send("list_objects_v2", **fields))
            for item in page.get("Contents", ()):
                if name := item["Key"][len(prefix) :]:
                    path = f"{folder}/{name}" if folder else name
                    listing.files[name] = self._entry(path, item["Size"], item)
            for item in page.get("CommonPrefixes", ()):
                name = item["Prefix"][len(prefix) : -1]
                (listing.folders if name else listing.others).append(name or "/")
            if not page.get("IsTruncated"):
                return listing
            fields["ContinuationToken"] = page["NextContinuationToken"]

    @staticmethod
    def _entry(path: str, size: int, reply: Mapping[str, Any]) -> Entry:
        # Listings give milliseconds and HEAD gives seconds; whole seconds compare across both.
        modified = float(int(reply["LastModified"].timestamp()))
        return Entry(path, size, reply["ETag"].strip('"'), modified, reply.get("StorageClass") or "")

    def is_archived(self, file: Entry) -> bool:
        if file.tier not in _COLD_CLASSES:
            return False
        reply = self._call("read", file.path, "head_object")
        if file.tier == "INTELLIGENT_TIERING":
            return bool(reply.get("ArchiveStatus"))
        return 'ongoing-request="false"' not in reply.get("Restore", "")

    def _refuse_invalid_name(self, path: str) -> None:
        """A refused HEAD has no body, so a bad name would look like expired credentials. A listing says why."""
        if not self._learned.takes_name and naming_advice("s3", self._bucket):
            try:
                self._retried("read", path, lambda: self._send("list_objects_v2", Prefix=self._key(path), MaxKeys=1))
            except Refused as refusal:
                if refusal.code in ("InvalidBucketName", "NoSuchBucket"):
                    raise
        self._learned.takes_name = True

    def stat(self, path: str) -> Entry | None:
        if self._key(path):
            self._refuse_invalid_name(path)
            with _unless_absent():
                reply = self._call("read", path, "head_object")
                return self._entry(path, reply["ContentLength"], reply)
        return None

    def read_into(self, file: Pinned, offset: int, buffer: memoryview) -> None:
        span = f"bytes={offset}-{offset + len(buffer) - 1}"
        fields: dict[str, Any] = {"Key": self._key(file.path), "Range": span, "IfMatch": f'"{file.version}"'}

        def fetch() -> None:
            reply = self._client.transfer("get_object", self._bucket, **fields)
            with contextlib.closing(reply.raw):
                size, version = reply.headers.get("Content-Length"), reply.headers.get("ETag", "").strip('"')
                if size != str(len(buffer)) or version != file.version:
                    raise self.changed(file)
                fill(buffer, reply)

        try:
            self._retried("read", file.path, fetch)
        except Refused as refusal:
            if refusal.status in (404, 412, 416):
                raise self.changed(file) from None
            raise

    def _holds(self, file: Entry | None, data: bytes) -> bool:
        with contextlib.suppress(CheckpointError):  # It was replaced under the read.
            return file is not None and file.size == len(data) and self.read(file, 0, file.size) == data
        return False

    def _put_once(self, path: str, data: bytes, condition: Condition | None) -> tuple[str, bool | None]:
        retried = functools.partial(self._retried, "write", path)

        def request(checksum: dict[str, str]) -> Reply:
            def put() -> Reply:
                fields = checksum | (condition.fields if condition else {})
                return self._try_on_wire(path, "put_object", memoryview(data), **fields)

            return condition.send(retried, put) if condition else retried(put)

        send = functools.partial(self._checksums("put_object").send, data, request)
        return condition.apply("put", send, self._learned.lacking_conditions) if condition else send()

    def _put(self, path: str, data: bytes, condition: Condition | None) -> bool:
        """What the service has not shown to be intact is read back, and replaced if it is damaged."""
        for _ in range(SENDS):
            try:
                etag, intact = self._put_once(path, data, condition)
            except Unmet as unmet:
                return condition is not None and condition.may_have_worked and self._holds(unmet.found, data)
            stored = None if intact else self.stat(path)
            # Another version is a later write, which is not this one's to judge.
            if stored is None or etag.strip('"') not in (stored.version, "") or self._holds(stored, data):
                return True
            condition = self._condition(path, stored)
        if stored:
            self.remove(stored)
        raise arrives_damaged(self.url(path))

    def write(self, path: str, data: bytes) -> None:
        self._put(path, data, None)

    def create(self, path: str, data: bytes) -> bool:
        return self._put(path, data, self._condition(path, None))

    def replace(self, file: Entry, data: bytes) -> bool:
        return self._put(file.path, data, self._condition(file.path, file))

    def delete(self, path: str) -> None:
        self._learned.removed_keys.add(self._key(path))
        self._drop(path, "delete_object")

    def remove(self, file: Entry) -> bool:
        condition, retried = self._condition(file.path, file), functools.partial(self._retried, "remove", file.path)

        def delete() -> None:
            condition.send(retried, lambda: self._try_on_wire(file.path, "delete_object", None, **condition.fields))

        self._learned.removed_keys.add(self._key(file.path))
        try:
            condition.apply("delete", delete, self._learned.lacking_conditions)
        except Unmet as unmet:
            return unmet.found is None
        return True

    def prune(self, folder: str) -> None:
        """S3 has no folders."""

    def begin(self, path: str) -> str:
        fields = self._class if takes_storage_class(path) else {}
        tries: list[None] = []

        def create() -> Any:
            tries.append(None)
            return self._try_change(path, "create_multipart_upload", **fields)

        upload = str(self._retried("write", path, create)["UploadId"])
        if len(tries) > 1:  # An earlier try may have worked, with only its reply lost.
            self._abort(path, but=upload)
        return upload

    def is_open(self, path: str, upload: str) -> bool:
        with _unless_absent():
            self._call("write", path, "list_parts", UploadId=upload, MaxParts=1)
            return True
        return False

    def _listed_parts(self, path: str, upload: str) -> dict[int, Mapping[str, Any]] | None:
        """By index. None if the service does not tell, which leaves the check of their ETags to `complete`."""
        parts: dict[int, Mapping[str, Any]] = {}
        marker: dict[str, int] = {}
        while True:
            try:
                page = self._call("list the parts of", path, "list_parts", UploadId=upload, **marker)
            except Refused as refusal:
                if refusal.status in (403, 501):
                    return None
                raise
            if not {"Parts", "IsTruncated", "UploadId"} & page.keys():
                return None
            parts |= {part["PartNumber"] - 1: part for part in page.get("Parts", ())}
            if not page.get("IsTruncated"):
                return parts
            marker = {"PartNumberMarker": page["NextPartNumberMarker"]}

    def sound_parts(self, path: str, upload: str, parts: Sequence[FinishedPart]) -> set[int]:
        with _unless_absent():
            listed = self._listed_parts(path, upload) if parts else None
            return {
                p.number for p in parts if listed is None or part_agrees(listed.get(p.number), p.token, p.size, p.crc)
            }
        return set()

    def put_part(self, path: str, upload: str, index: int, offset: int, data: memoryview) -> StoredPart:
        def request(checksum: dict[str, str]) -> Reply:
            fields: dict[str, Any] = {"UploadId": upload, "PartNumber": index + 1, **checksum}
            return self._retried("write", path, lambda: self._try_on_wire(path, "upload_part", data, **fields))

        return self._checksums("upload_part").send_part(self.url(path), data, request)

    def copy_part(self, path: str, upload: str, index: int, source: Store, file: Pinned, span: range) -> str | None:
        if not isinstance(source, S3Store) or source._bucket in self._refused_copies or not span:
            return None
        if len({store._client.settings(store._bucket).endpoint_url for store in (self, source)}) > 1:
            return None
        fields = {
            "UploadId": upload,
            "PartNumber": index + 1,
            "CopySource": {"Bucket": source._bucket, "Key": source._key(file.path)},
            "CopySourceIfMatch": f'"{file.version}"',
            "CopySourceRange": f"bytes={span.start}-{span.stop - 1}",
        }
        if len(span) == file.size:  # S3 takes no range of an object of 5 MB or less.
            del fields["CopySourceRange"]
        try:
            reply = self._retried("write", path, lambda: self._try_change(path, "upload_part_copy", **fields))
        except Refused:  # These credentials may not read the source. An ordinary copy meets any other cause again.
            self._refused_copies.add(source._bucket)
            return None
        return str(reply["CopyPartResult"]["ETag"])

    def flush(self, path: str, upload: str) -> None:
        """A part is durable once it is acknowledged."""

    def assemble(self, path: str, upload: str, tokens: Sequence[str]) -> None:
        """S3 joins parts only in `complete`. This finds out beforehand whether it still has them all."""
        listed = self._listed_parts(path, upload)
        if listed is not None and not all(part_agrees(listed.get(index), token) for index, token in enumerate(tokens)):
            raise StorageError(
                f"The store no longer holds every part that was uploaded for {self.url(path)}. "
                "Run the same command again to redo them."
            )

    def complete(self, path: str, upload: str, tokens: Sequence[str]) -> None:
        parts = [{"PartNumber": index + 1, "ETag": token} for index, token in enumerate(tokens)]
        condition, retried = self._condition(path, None), functools.partial(self._retried, "write", path)
        # AWS fails a conditional upload for good if its key was deleted since it began, as an older result is.
        if self._key(path) in self._learned.removed_keys and self._is_on_aws():
            condition.fields = {}

        def attempt() -> Any:
            fields = {"UploadId": upload, "MultipartUpload": {"Parts": parts}, **condition.fields}
            try:
                return self._try_change(path, "complete_multipart_upload", **fields)
            except botocore.exceptions.ClientError as error:
                if error.response.get("Error", {}).get("Code") == "ConditionalRequestConflict":
                    condition.fields = {}  # An earlier process may have made that deletion.
                raise

        try:
            reply = condition.apply(
                "complete", lambda: condition.send(retried, attempt), self._learned.lacking_conditions
            )
        except Unmet as unmet:
            found = unmet.found
        except Refused as refusal:
            if refusal.code != "NoSuchUpload" or (found := self.stat(path)) is None:
                raise
        else:
            self._learned.opaque_etags |= reply.get("ETag", "").strip('"').lower() != multipart_etag(tokens)
            return
        if found is None or not self._came_from(found, upload, tokens, condition.may_have_worked):
            raise self.occupied(path)

    def _is_on_aws(self) -> bool:
        return bool(_AWS_ENDPOINT.search(self._client.settings(self._bucket).endpoint_url))

    def _came_from(self, file: Entry, upload: str, tokens: Sequence[str], reply_lost: bool) -> bool:
        """Whether a file is this upload's. Where its ETag cannot show that, the upload must have ended under a try."""
        etag = multipart_etag(tokens)
        if file.version.lower() == etag:
            return reply_lost or not self.is_open(file.path, upload)
        opaque = etag is None or self._learned.opaque_etags or self._is_directory_bucket
        return opaque and reply_lost and not self.is_open(file.path, upload)

    def abort(self, path: str) -> None:
        self._abort(path)

    def _abort(self, path: str, but: str | None = None) -> None:
        for upload in self._uploads_to(path):
            if upload != but:
                self._drop(path, "abort_multipart_upload", UploadId=upload)

    def _uploads_to(self, path: str) -> list[str]:
        key = self._key(path)
        # A directory bucket lists uploads only by folder, and MinIO only by the whole key.
        prefix = key[: key.rfind("/") + 1] if self._is_directory_bucket else key
        fields = {"Prefix": prefix} if prefix else {}
        uploads: list[str] = []
        while True:
            page = self._retried("list uploads to", path, lambda: self._send("list_multipart_uploads", **fields))
            uploads += [upload["UploadId"] for upload in page.get("Uploads", ()) if upload["Key"] == key]
            if not page.get("IsTruncated"):
                return uploads
            fields["KeyMarker"] = page["NextKeyMarker"]
            if not self._is_directory_bucket:
                fields["UploadIdMarker"] = page["NextUploadIdMarker"]
