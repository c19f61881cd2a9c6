"""S3 and compatible stores: s3fs's client, used directly for pinned reads and multipart uploads."""

import asyncio
import io
import random
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, TypeVar

import aiohttp
import botocore.exceptions
import s3fs
from fsspec.asyn import sync

from shardflow.errors import StorageError
from shardflow.storage.base import Entry, Listing, Pinned, Store
from shardflow.text import MIB

Value = TypeVar("Value")

_ATTEMPTS = 7
_FIRST_WAIT_S = 0.1
_BROKEN_CONNECTION = (
    botocore.exceptions.ConnectionError,
    botocore.exceptions.HTTPClientError,
    botocore.exceptions.IncompleteReadError,
    aiohttp.ClientError,
    asyncio.IncompleteReadError,
    ConnectionError,
    TimeoutError,
)
_TRANSIENT_CODES = {"SlowDown", "RequestTimeout", "ConditionalRequestConflict", "InternalError"}
_CHECK_KEYS = (
    "Check the credentials (AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, AWS_PROFILE, "
    "or --source-option and --destination-option) and what they are allowed to do."
)
_REMEDIES = {
    "NoSuchBucket": "Check the bucket's name and the endpoint (AWS_ENDPOINT_URL). No bucket is ever created.",
    "NoSuchUpload": "The store dropped an unfinished upload. Run the same command again to redo it.",
    "InvalidObjectState": "The object is archived. Restore it first.",
}


class _Refused(StorageError):
    """The service's final answer to a request."""

    def __init__(self, message: str, status: int = 0, code: str = "") -> None:
        super().__init__(message)
        self.status, self.code = status, code


class _Body(io.RawIOBase):
    """A part as a file. botocore takes no memoryview, and would keep a copy until the next garbage collection."""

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
    min_part_bytes = 5 * MIB

    def __init__(self, root: str, options: Mapping[str, Any]) -> None:
        super().__init__("s3://", root)
        # Retries happen here alone: botocore's and s3fs's would multiply with them, and miss cut bodies.
        config = {"retries": {"total_max_attempts": 1}, "max_pool_connections": 64, "read_timeout": 120}
        config.update(options.get("config_kwargs", {}))
        self._fs = s3fs.S3FileSystem(**{**options, "config_kwargs": config, "skip_instance_cache": True})
        self._defaults = {**self._fs.s3_additional_kwargs, **self._fs.req_kw}

    def _key(self, path: str) -> str:
        return self.full_path(path).partition("/")[2]

    async def _send(self, operation: str, **fields: Any) -> Any:
        bucket = self.root.partition("/")[0]
        await self._fs.set_session()
        client = await self._fs.get_s3(bucket)
        model = client.meta.service_model.operation_model(client.meta.method_to_api_mapping[operation])
        accepted = {key: value for key, value in self._defaults.items() if key in model.input_shape.members}
        return await getattr(client, operation)(Bucket=bucket, **accepted, **fields)

    def _retried(self, action: str, path: str, request: Callable[[], Awaitable[Value]]) -> Value:
        failed = f"Cannot {action} {self.url(path)}"
        for attempt in range(_ATTEMPTS):
            if attempt:
                time.sleep(_FIRST_WAIT_S * 2 ** (attempt - 1) * random.uniform(0.5, 1.5))
            try:
                result: Value = sync(self._fs.loop, request)
                return result
            except botocore.exceptions.ClientError as error:
                status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
                code, said = (error.response.get("Error", {}).get(key) or "" for key in ("Code", "Message"))
                reason = f"the store answered {code} ({said.rstrip('.')})"
                if (status < 500 or status == 501) and status != 429 and code not in _TRANSIENT_CODES:
                    remedy = _REMEDIES.get(code, _CHECK_KEYS if status in (401, 403) else "")
                    raise _Refused(f"{failed}: {reason}. {remedy}".strip(), status, code) from None
            except _BROKEN_CONNECTION as error:
                reason = str(error).rstrip(".") or type(error).__name__
            except botocore.exceptions.NoCredentialsError:
                raise StorageError(f"{failed}: no credentials were found. {_CHECK_KEYS}") from None
            except (botocore.exceptions.BotoCoreError, TypeError, ValueError) as error:
                first_line = " ".join(str(error).split()).partition(": Bucket name must")[0]
                raise StorageError(f"{failed}: {first_line}. Check the URL and its options.") from None
        raise StorageError(
            f"{failed} after {_ATTEMPTS} tries: {reason}. "
            "Check the endpoint (AWS_ENDPOINT_URL) and the network, then run the same command again."
        )

    def _call(self, action: str, path: str, operation: str, **fields: Any) -> Any:
        return self._retried(action, path, lambda: self._send(operation, Key=self._key(path), **fields))

    def _call_if_present(self, action: str, path: str, operation: str, **fields: Any) -> Any:
        try:
            return self._call(action, path, operation, **fields)
        except _Refused as refusal:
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
            names = (item["Prefix"][len(prefix) : -1] for item in page.get("CommonPrefixes", ()))
            listing.folders.extend(name for name in names if name)
            if not page.get("IsTruncated"):
                return listing
            fields["ContinuationToken"] = page["NextContinuationToken"]

    @staticmethod
    def _entry(path: str, size: int, reply: Mapping[str, Any]) -> Entry:
        # Listings give milliseconds and HEAD gives seconds; whole seconds compare across both.
        return Entry(path, size, reply["ETag"].strip('"'), float(int(reply["LastModified"].timestamp())))

    def stat(self, path: str) -> Entry | None:
        reply = self._call_if_present("read", path, "head_object") if self._key(path) else None
        return None if reply is None else self._entry(path, reply["ContentLength"], reply)

    def read_into(self, file: Pinned, offset: int, buffer: memoryview) -> None:
        async def fetch() -> None:
            span = f"bytes={offset}-{offset + len(buffer) - 1}"
            reply = await self._send("get_object", Key=self._key(file.path), Range=span, IfMatch=f'"{file.version}"')
            body, filled = reply["Body"], 0
            try:
                if reply["ContentLength"] != len(buffer) or reply["ETag"].strip('"') != file.version:
                    raise self.changed(file)
                while chunk := await body.read(MIB):
                    buffer[filled : filled + len(chunk)] = chunk
                    filled += len(chunk)
            finally:
                body.close()
            if filled < len(buffer):
                raise ConnectionError("the reply was cut short")

        try:
            self._retried("read", file.path, fetch)
        except _Refused as refusal:
            if refusal.status in (404, 412, 416):
                raise self.changed(file) from None
            raise

    def write(self, path: str, data: bytes) -> None:
        self._call("write", path, "put_object", Body=data)

    def create(self, path: str, data: bytes) -> bool:
        try:
            self._call("write", path, "put_object", Body=data, IfNoneMatch="*")
        except _Refused as refusal:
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
        return str(self._call("write", path, "create_multipart_upload")["UploadId"])

    def is_open(self, path: str, upload: str) -> bool:
        return self._call_if_present("write", path, "list_parts", UploadId=upload, MaxParts=1) is not None

    def put_part(self, path: str, upload: str, index: int, offset: int, data: memoryview) -> str:
        async def send() -> Any:
            fields = {"Key": self._key(path), "UploadId": upload, "PartNumber": index + 1}
            with _Body(data) as body:
                return await self._send("upload_part", Body=body, **fields)

        return str(self._retried("write", path, send)["ETag"])

    def flush(self, path: str, upload: str) -> None:
        """A part is durable once it is acknowledged."""

    def complete(self, path: str, upload: str, tokens: Sequence[str]) -> None:
        parts = [{"PartNumber": index + 1, "ETag": token} for index, token in enumerate(tokens)]
        try:
            self._call("write", path, "complete_multipart_upload", UploadId=upload, MultipartUpload={"Parts": parts})
        except _Refused as refusal:
            # The path was empty before, so a file there now comes from a try whose reply was lost.
            if refusal.code != "NoSuchUpload" or self.stat(path) is None:
                raise

    def abort(self, path: str) -> None:
        key = self._key(path)
        reply = self._retried("list uploads to", path, lambda: self._send("list_multipart_uploads", Prefix=key))
        for upload in reply.get("Uploads", ()):
            if upload["Key"] == key:
                self._call_if_present("remove", path, "abort_multipart_upload", UploadId=upload["UploadId"])
