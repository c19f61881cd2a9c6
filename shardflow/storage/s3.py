"""S3 and compatible stores: pinned reads, multipart uploads, and copies on the server."""

import base64
import contextlib
import io
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from zlib_ng import zlib_ng

from shardflow.errors import StorageError
from shardflow.storage.base import Entry, Listing, Pinned, Store, StoredPart, takes_storage_class
from shardflow.storage.s3_client import Refused, S3Client
from shardflow.storage.s3_wire import fill
from shardflow.text import MIB

Value = TypeVar("Value")

_COLD_CLASSES = ("GLACIER", "DEEP_ARCHIVE", "INTELLIGENT_TIERING")


class _Body(io.RawIOBase):
    """A part as a file, for signing: botocore takes no memoryview."""

    def __init__(self, data: memoryview) -> None:
        self._data, self._position = data, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def read(self, size: int | None = -1, /) -> bytes:
        chunk = bytes(self._data[self._position :][: None if size is None or size < 0 else size])
        self._position += len(chunk)
        return chunk

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        self._position = offset + (0, self._position, len(self._data))[whence]
        return self._position

    def close(self) -> None:
        self._data = memoryview(b"")
        super().close()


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

    @property
    def _bucket(self) -> str:
        return self.root.partition("/")[0]

    def _key(self, path: str) -> str:
        return self.full_path(path).partition("/")[2]

    def _send(self, operation: str, **fields: Any) -> Any:
        return self._client.call(operation, self._bucket, **fields)

    def _retried(self, action: str, path: str, request: Callable[[], Value]) -> Value:
        return self._client.retried(f"Cannot {action} {self.url(path)}", request)

    def _call(self, action: str, path: str, operation: str, **fields: Any) -> Any:
        return self._retried(action, path, lambda: self._send(operation, Key=self._key(path), **fields))

    def _call_if_present(self, action: str, path: str, operation: str, **fields: Any) -> Any:
        try:
            return self._call(action, path, operation, **fields)
        except Refused as refusal:
            if refusal.status == 404:
                return None
            raise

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

    def stat(self, path: str) -> Entry | None:
        reply = self._call_if_present("read", path, "head_object") if self._key(path) else None
        return None if reply is None else self._entry(path, reply["ContentLength"], reply)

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

    def write(self, path: str, data: bytes) -> None:
        self._call("write", path, "put_object", Body=data)

    def create(self, path: str, data: bytes) -> bool:
        try:
            self._call("write", path, "put_object", Body=data, IfNoneMatch="*")
        except Refused as refusal:
            if refusal.status == 412:
                # A retry meets its own first try when only the reply was lost.
                return self.read_whole(path) == data
            if refusal.status != 501:
                raise
            if self.stat(path):  # A store with no conditional create.
                return False
            self.write(path, data)
        return True

    def delete(self, path: str) -> None:
        self._call_if_present("remove", path, "delete_object")

    def prune(self, folder: str) -> None:
        """S3 has no folders."""

    def begin(self, path: str) -> str:
        fields = self._class if takes_storage_class(path) else {}
        tries: list[None] = []

        def create() -> Any:
            tries.append(None)
            return self._send("create_multipart_upload", Key=self._key(path), **fields)

        upload = str(self._retried("write", path, create)["UploadId"])
        if len(tries) > 1:  # An earlier try may have worked, with only its reply lost.
            self._abort(path, but=upload)
        return upload

    def is_open(self, path: str, upload: str) -> bool:
        return self._call_if_present("write", path, "list_parts", UploadId=upload, MaxParts=1) is not None

    def put_part(self, path: str, upload: str, index: int, offset: int, data: memoryview) -> StoredPart:
        fields: dict[str, Any] = {"Key": self._key(path), "UploadId": upload, "PartNumber": index + 1}
        crc = base64.b64encode(zlib_ng.crc32(data).to_bytes(4, "big")).decode()
        if getattr(self._client.settings(self._bucket).config, "request_checksum_calculation", "") != "when_required":
            fields["ChecksumCRC32"] = crc

        def send() -> Any:
            with _Body(data) as body:
                return self._client.transfer("upload_part", self._bucket, data, Body=body, **fields).headers

        reply = self._retried("write", path, send)
        if (repeated := reply.get("x-amz-checksum-crc32")) not in (None, "", crc):
            raise StorageError(f"{self.url(path)} arrived with another CRC32 than it was sent with. Run again.")
        # A store that ignores the checksum does not repeat it.
        return StoredPart(str(reply["ETag"]), checked=repeated == crc)

    def copy_part(self, path: str, upload: str, index: int, source: Store, file: Pinned, span: range) -> str | None:
        if not isinstance(source, S3Store) or source._bucket in self._refused_copies or not span:
            return None
        if len({store._client.settings(store._bucket).endpoint_url for store in (self, source)}) > 1:
            return None
        fields = {
            "CopySource": {"Bucket": source._bucket, "Key": source._key(file.path)},
            "CopySourceIfMatch": f'"{file.version}"',
            "CopySourceRange": f"bytes={span.start}-{span.stop - 1}",
        }
        if len(span) == file.size:  # S3 takes no range of an object of 5 MB or less.
            del fields["CopySourceRange"]
        try:
            reply = self._call("write", path, "upload_part_copy", UploadId=upload, PartNumber=index + 1, **fields)
        except Refused:  # These credentials may not read the source. An ordinary copy meets any other cause again.
            self._refused_copies.add(source._bucket)
            return None
        return str(reply["CopyPartResult"]["ETag"])

    def flush(self, path: str, upload: str) -> None:
        """A part is durable once it is acknowledged."""

    def complete(self, path: str, upload: str, tokens: Sequence[str]) -> None:
        parts = [{"PartNumber": index + 1, "ETag": token} for index, token in enumerate(tokens)]
        try:
            self._call("write", path, "complete_multipart_upload", UploadId=upload, MultipartUpload={"Parts": parts})
        except Refused as refusal:
            # The path was empty before, so a file there now comes from a try whose reply was lost.
            if refusal.code != "NoSuchUpload" or self.stat(path) is None:
                raise

    def abort(self, path: str) -> None:
        self._abort(path)

    def _abort(self, path: str, but: str | None = None) -> None:
        key = self._key(path)
        reply = self._retried("list uploads to", path, lambda: self._send("list_multipart_uploads", Prefix=key))
        for upload in reply.get("Uploads", ()):
            if upload["Key"] == key and upload["UploadId"] != but:
                self._call_if_present("remove", path, "abort_multipart_upload", UploadId=upload["UploadId"])
