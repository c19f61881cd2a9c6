"""Google Cloud Storage. gcsfs signs requests and reads zonal buckets; all else goes to the JSON API directly.

A part is an object of its own, whose token is its MD5. The service composes up to 32 objects into one and deletes
them in the same request, so an upload consists of *pieces*: single parts, and runs of parts that were composed.

A composed object has the storage class of its parts, so parts are uploaded in the final class. Publishing is one more
compose, which never replaces a file. Reads and changes are tied to an object's generation.
"""

import contextlib
import hashlib
import inspect
import itertools
import json
import posixpath
import re
import uuid
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NamedTuple

from fsspec.asyn import sync
from gcsfs.core import GCSFileSystem
from gcsfs.retry import HttpError, is_retriable, validate_response

from shardflow.errors import StorageError
from shardflow.storage.base import Entry, FinishedPart, Listing, Pinned, StoredPart, takes_storage_class
from shardflow.storage.cloud import Body, CloudStore, fill, md5_of
from shardflow.storage.generic import GenericStore
from shardflow.storage.secrets import Secrets
from shardflow.threads import in_parallel

_MOST_COMPOSED_AT_ONCE = 32
_CONTENT_TYPE = "application/octet-stream"
#: The metadata key under which a finished file names its upload.
_UPLOAD_KEY = "shardflow-upload"
#: gcsfs raises these for 404 and 412.
_CONDITION_FAILED = (FileNotFoundError, FileExistsError)
#: gcsfs's request without its retries.
_request_once = inspect.unwrap(GCSFileSystem._request)

Resource = dict[str, Any]


class _Piece(NamedTuple):
    """`digest` is that of the tokens of the parts that were composed into it, and empty for a single part."""

    parts: range
    digest: str
    file: Entry
    md5: str | None = None


def _digest(tokens: Sequence[str]) -> str:
    return hashlib.sha256(",".join(tokens).encode()).hexdigest()[:16]


def _generation(file: Pinned) -> str:
    return file.version.partition("-")[2]


def _as_entry(path: str, resource: Resource) -> Entry:
    """`updated` would not do as the time: it also moves with the object's class and metadata."""
    size, written = int(resource["size"]), datetime.fromisoformat(resource["timeCreated"]).timestamp()
    return Entry(path, size, f"{size}-{resource['generation']}", written, resource.get("storageClass", ""))


class GcsStore(CloudStore):
    service = "gcs"

    def __init__(self, scheme: str, root: str, filesystem: Any, secrets: Secrets, storing: Mapping[str, Any]) -> None:
        super().__init__(scheme, root, filesystem, secrets)
        self._kms_key, self._storage_class = storing.get("kms_key"), str(storing.get("storage_class") or "").upper()
        self._layouts: dict[str, Resource] = {}

    def _may_pass(self, error: Exception) -> bool:
        if isinstance(error, HttpError) and error.code in (400, 501):
            return "match calculated MD5" in str(error)  # The body was damaged on its way.
        return isinstance(error, TimeoutError) or bool(is_retriable(error))

    def _ask(self, method: str, route: str, *names: str, **options: Any) -> Resource:
        """`names` are quoted into the route. Options that are not `json`, `data` or `headers` form the query."""

        def send() -> Any:
            return sync(self._fs.loop, _request_once, self._fs, method, route, *names, **options)[-1]

        return dict(json.loads(self._retried(send, changes=method != "GET") or "{}"))

    def _locate(self, path: str) -> tuple[str, str]:
        bucket, _, key = self.full_path(path).partition("/")
        return bucket, key

    def _layout(self) -> Resource:
        """What kind of bucket this is. It is empty where the service will not say."""
        bucket, key = self._locate("")
        if bucket not in self._layouts:
            try:
                self._layouts[bucket] = self._ask("GET", "b/{}/storageLayout", bucket, prefix=key and f"{key}/")
            except (OSError, HttpError) as error:
                if self._may_pass(error):
                    raise
                self._layouts[bucket] = {}
        return self._layouts[bucket]

    def _resource(self, path: str) -> Resource:
        """Empty when there is no such object."""
        bucket, key = self._locate(path)
        with self._explained("read", path), contextlib.suppress(FileNotFoundError):
            if key and not key.endswith("/"):
                return self._ask("GET", "b/{}/o/{}", bucket, key)
        return {}

    def stat(self, path: str) -> Entry | None:
        resource = self._resource(path)
        return _as_entry(path, resource) if resource else None

    def _children(self, folder: str) -> tuple[dict[str, Resource], list[str]]:
        """A folder's objects by name, and the names of its folders."""
        bucket, key = self._locate(folder)
        prefix, pages = key and f"{key.rstrip('/')}/", list[Resource]()
        query = {"prefix": prefix or None, "delimiter": "/", "includeFoldersAsPrefixes": "true"}
        with self._explained("list", folder):
            try:
                pages.append(self._ask("GET", "b/{}/o", bucket, **query))
            except FileNotFoundError:
                if self._advice():
                    raise
                return {}, []
            while token := pages[-1].get("nextPageToken"):
                pages.append(self._ask("GET", "b/{}/o", bucket, pageToken=token, **query))
        items = (item for page in pages for item in page.get("items", []) if not item["name"].endswith("/"))
        folders = {name[len(prefix) : -1] for page in pages for name in page.get("prefixes", []) if name != prefix}
        return {item["name"][len(prefix) :]: item for item in items}, sorted(folders)

    def list_folder(self, folder: str = "") -> Listing:
        objects, folders = self._children(folder)
        files = {name: _as_entry(posixpath.join(folder, name), resource) for name, resource in objects.items()}
        return Listing(files, [name for name in folders if name], ["/" for name in folders if not name])

    def _is_zonal(self) -> bool:
        return self._layout().get("locationType") == "zone"

    def read_into(self, file: Pinned, offset: int, buffer: memoryview) -> None:
        with self._explained("read", file.path):
            zonal = self._is_zonal()
        (GenericStore if zonal else CloudStore).read_into(self, file, offset, buffer)

    def _fetch(self, file: Pinned, start: int, stop: int) -> Any:
        """A zonal bucket is read over gRPC."""
        return self._fs.cat_file(self.full_path(file.path), start, stop, generation=_generation(file))

    async def _download(self, file: Pinned, offset: int, buffer: memoryview) -> bool:
        fs, path = self._fs, self.full_path(file.path)
        session, url = await fs._set_session(), fs.url(path, generation=_generation(file))
        headers = fs._get_headers({"Range": f"bytes={offset}-{offset + len(buffer) - 1}"})
        async with session.get(url, params=fs._get_params({}), headers=headers, timeout=fs.requests_timeout) as reply:
            if reply.status in (200, 206):
                return await fill(buffer, reply)
            if reply.status not in (404, 416):
                validate_response(reply.status, await reply.read(), path)
                raise HttpError({"code": reply.status, "message": reply.reason})
        return False

    def _insert(self, path: str, data: bytes | memoryview, properties: Resource, **conditions: str) -> Resource:
        """The service compares the data with the property `md5Hash` before it stores anything."""
        bucket, key = self._locate(path)
        if self._is_zonal():
            raise StorageError(
                f"gs://{bucket} is a zonal bucket, which cannot join uploaded parts, so shardflow cannot write to it.\n"
                "Choose a destination in a regional or multi-regional bucket."
            )
        boundary, resource = uuid.uuid4().hex, json.dumps({"name": key, **properties})
        opening = f"--{boundary}\r\nContent-Type: application/json; charset=UTF-8\r\n\r\n{resource}\r\n"
        opening += f"--{boundary}\r\nContent-Type: {_CONTENT_TYPE}\r\n\r\n"
        body = Body(opening.encode(), data, f"\r\n--{boundary}--".encode())
        headers = {"Content-Type": f'multipart/related; boundary="{boundary}"', "Content-Length": str(body.size)}
        route = f"{self._fs.base.removesuffix('storage/v1/')}upload/storage/v1/b/{{}}/o"
        query = {"uploadType": "multipart", "kmsKeyName": self._kms_key, **conditions}
        with contextlib.closing(body):
            return self._ask("POST", route, bucket, headers=headers, data=body, **query)

    def _put_if(self, path: str, data: bytes, expected: Entry | None) -> bool:
        with self._explained("write", path), contextlib.suppress(FileExistsError):
            generation = _generation(expected) if expected else "0"
            self._insert(path, data, {"md5Hash": md5_of(data)}, ifGenerationMatch=generation)
            return True
        return False

    def _delete_if(self, file: Entry) -> bool:
        with self._explained("remove", file.path), contextlib.suppress(*_CONDITION_FAILED):
            self._ask("DELETE", "b/{}/o/{}", *self._locate(file.path), ifGenerationMatch=_generation(file))
            return True
        return False

    def prune(self, folder: str) -> None:
        """Only a hierarchical bucket keeps empty folders, and it refuses to delete one that holds anything."""
        bucket, key = self._locate(folder)
        with contextlib.suppress(StorageError), self._explained("remove", folder):
            layout = self._layout()
            flat = "locationType" in layout and not layout.get("hierarchicalNamespace", {}).get("enabled")
            if key and not flat:
                self._ask("DELETE", "b/{}/folders/{}", bucket, f"{key}/")

    def _class_for(self, path: str) -> str:
        return self._storage_class if takes_storage_class(path) else ""

    def put_part(self, path: str, upload: str, index: int, offset: int, data: memoryview) -> StoredPart:
        properties = {"storageClass": chosen} if (chosen := self._class_for(path)) else {}
        with self._explained("write", path):
            md5 = md5_of(data)
            stored = self._insert(f"{self._staging(path)}/{upload}.{index}", data, properties | {"md5Hash": md5})
        return StoredPart(md5, checked=stored.get("md5Hash") == md5)

    def _is_published(self, path: str, upload: str) -> bool:
        return bool(self._resource(path).get("metadata", {}).get(_UPLOAD_KEY) == upload)

    def is_open(self, path: str, upload: str) -> bool:
        return super().is_open(path, upload) and not self._is_published(path, upload)

    def _pieces(self, path: str, upload: str) -> list[_Piece]:
        pieces, staging = [], self._staging(path)
        for name, resource in self._children(staging)[0].items():
            if match := re.fullmatch(rf"{re.escape(upload)}\.(\d+)(?:-(\d+)\.(\w+))?", name):
                parts, file = range(int(match[1]), int(match[2] or match[1]) + 1), f"{staging}/{name}"
                pieces.append(_Piece(parts, match[3] or "", _as_entry(file, resource), resource.get("md5Hash")))
        return pieces

    def _is_sound(self, piece: _Piece, finished: Mapping[int, FinishedPart]) -> bool:
        parts = [finished[number] for number in piece.parts if number in finished]
        if len(parts) < len(piece.parts) or sum(part.size for part in parts) != piece.file.size:
            return False
        if piece.digest and piece.digest != _digest([part.token for part in parts]):
            return False
        if not piece.digest and parts[0].token:  # A listing leaves out the MD5 of an object with a KMS key.
            return parts[0].token == (piece.md5 or self._resource(piece.file.path).get("md5Hash"))
        starts = itertools.accumulate((part.size for part in parts), initial=0)
        placed = zip(parts, starts, strict=False)
        return all(part.crc is None or part.crc == self.crc32(piece.file, at, part.size) for part, at in placed)

    def sound_parts(self, path: str, upload: str, parts: Sequence[FinishedPart]) -> set[int]:
        """A composed piece that is not sound is deleted, since the parts that are put again would not replace it."""
        finished, sound = {part.number: part for part in parts}, set[int]()
        for piece in self._pieces(path, upload):
            if self._is_sound(piece, finished):
                sound.update(piece.parts)
            elif piece.digest:
                self._delete_if(piece.file)
        return sound

    def _cover(self, path: str, upload: str, tokens: Sequence[str]) -> list[_Piece]:
        """The fewest pieces that hold the parts with these tokens, in order. Pieces nest, and never merely overlap."""
        longest = {}
        for piece in sorted(self._pieces(path, upload), key=lambda piece: (len(piece.parts), piece.digest)):
            own = tokens[piece.parts.start : piece.parts.stop]
            if len(own) == len(piece.parts) and (
                piece.digest == _digest(own) if piece.digest else not (own[0] and piece.md5) or own[0] == piece.md5
            ):
                longest[piece.parts.start] = piece
        cover, position = [], 0
        while position < len(tokens):
            if position not in longest:
                raise self._lost(path)
            cover.append(longest[position])
            position = longest[position].parts.stop
        return cover

    def _in_class(self, piece: _Piece, wanted: str) -> _Piece:
        """Only objects of one class can be composed. An earlier run, or a lifecycle rule, may have left another."""
        if piece.file.tier == wanted:
            return piece
        route, place = "b/{}/o/{}/rewriteTo/b/{}/o/{}", self._locate(piece.file.path)
        options: Resource = {"json": {"contentType": _CONTENT_TYPE, "storageClass": wanted}}
        options |= {"destinationKmsKeyName": self._kms_key, "ifGenerationMatch": _generation(piece.file)}
        reply: Resource = {}
        try:
            while not reply.get("done"):
                reply = self._ask("POST", route, *place, *place, rewriteToken=reply.get("rewriteToken"), **options)
        except _CONDITION_FAILED:  # A retry meets its own first try when only the reply was lost.
            reply = {"resource": self._resource(piece.file.path)}
            if reply["resource"].get("storageClass") != wanted:
                raise
        return piece._replace(file=_as_entry(piece.file.path, reply["resource"]))

    def _compose(self, sources: Sequence[Entry], path: str, **properties: Any) -> Entry | None:
        """None if a source is gone or the path is taken. Sources that this request deletes are not billed for."""
        body = {
            "sourceObjects": [
                {"name": self._locate(file.path)[1], "objectPreconditions": {"ifGenerationMatch": _generation(file)}}
                for file in sources
            ],
            "destination": {"contentType": _CONTENT_TYPE, "storageClass": sources[0].tier or None, **properties},
            "deleteSourceObjects": True,
        }
        query = {"ifGenerationMatch": "0", "kmsKeyName": self._kms_key}
        with contextlib.suppress(*_CONDITION_FAILED):
            return _as_entry(path, self._ask("POST", "b/{}/o/{}/compose", *self._locate(path), json=body, **query))
        return None

    def _assemble(self, path: str, upload: str, tokens: Sequence[str]) -> Entry:
        def merge(group: list[_Piece]) -> _Piece:
            if len(group) == 1:
                return group[0]
            parts = range(group[0].parts.start, group[-1].parts.stop)
            digest = _digest(tokens[parts.start : parts.stop])
            name = f"{self._staging(path)}/{upload}.{parts[0]}-{parts[-1]}.{digest}"
            merged = self._compose([piece.file for piece in group], name) or self.stat(name)
            if merged is None or merged.size != sum(piece.file.size for piece in group):
                raise self._lost(path)
            return _Piece(parts, digest, merged)

        pieces, width = self._cover(path, upload, tokens), 1
        wanted = self._class_for(path) or max(pieces, key=lambda piece: piece.file.modified).file.tier
        pieces = in_parallel(lambda piece: self._in_class(piece, wanted), pieces)
        while len(pieces) > 1:
            width *= _MOST_COMPOSED_AT_ONCE
            groups: dict[int, list[_Piece]] = {}
            for piece in pieces:
                groups.setdefault(piece.parts.start // width, []).append(piece)
            pieces = in_parallel(merge, groups.values())
        return pieces[0].file

    def _publish(self, path: str, upload: str, whole: Entry) -> None:
        if self.stat(path) is None and self._compose([whole], path, metadata={_UPLOAD_KEY: upload}):
            return
        if self._is_published(path, upload):
            return
        if (found := self.stat(path)) is None:
            raise self._lost(path)
        if not self._holds_the_same(found, whole):  # Older releases did not name the upload in what they published.
            raise self.occupied(path)
