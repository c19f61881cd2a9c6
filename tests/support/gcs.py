"""A loopback stand-in for one bucket of Cloud Storage's JSON API, with what the emulator lacks.

It follows the service's documents on conditions, checksums, classes, keys, composing, and folders.
"""

import base64
import contextlib
import datetime
import hashlib
import itertools
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote, urlsplit

CLASSES = ("STANDARD", "NEARLINE", "COLDLINE", "ARCHIVE")
KEY = "projects/tests/locations/us/keyRings/ring/cryptoKeys/key"
PAGE = 50


class Request(NamedTuple):
    method: str
    path: str


class Refusal(Exception):
    pass


def md5(data):
    return base64.b64encode(hashlib.md5(data).digest()).decode()


def now():
    return datetime.datetime.now(datetime.UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


class Bucket:
    """`fault` sees each request, and may answer as for `tests.support.proxy`: a refusal, "flip", "cut" or "lose"."""

    def __init__(self):
        self.data, self.resources, self.folders, self.log = {}, {}, set(), []
        self.hierarchical = self.zonal = False
        self.fault = lambda request: None
        #: What soft delete would keep and bill.
        self.deleted_bytes = 0
        self.generations = itertools.count(1)

    def check(self, name, conditions):
        if conditions.get("ifGenerationMatch") not in (None, self.resources.get(name, {}).get("generation", "0")):
            raise Refusal(412, "At least one of the pre-conditions you specified did not hold.")

    def find(self, name):
        if name not in self.resources:
            raise Refusal(404, "No such object.")
        return self.resources[name]

    def put(self, name, data, properties, key=None):
        resource = {"storageClass": "STANDARD", **properties, "name": name, "size": str(len(data)), "kmsKeyName": key}
        if resource["storageClass"] not in CLASSES:
            raise Refusal(400, "Invalid storage class.")
        if key not in (None, KEY):
            raise Refusal(403, "Permission denied on Cloud KMS key.")
        self.deleted_bytes += len(self.data.get(name, b""))
        resource |= {"generation": str(next(self.generations)), "timeCreated": now(), "updated": now()}
        self.data[name], self.resources[name] = data, resource
        if self.hierarchical:
            self.folders.update(name[: at + 1] for at, letter in enumerate(name) if letter == "/")
        return resource

    def insert(self, query, body, flip):
        boundary = body.partition(b"\n")[0].strip()
        line = body[len(boundary) :].partition(b"\n")[0] + b"\n"
        properties, data = (part.split(line * 2, 1)[1].removesuffix(line) for part in body.split(boundary)[1:3])
        properties, data = json.loads(properties), bytes([data[0] ^ 1]) + data[1:] if flip else data
        self.check(properties["name"], query)
        if properties.setdefault("md5Hash", md5(data)) != md5(data):
            raise Refusal(400, 'Provided MD5 hash "a" doesn\'t match calculated MD5 hash "b".')
        return self.put(properties["name"], data, properties, query.get("kmsKeyName"))

    def compose(self, name, query, asked):
        names = [source["name"] for source in asked["sourceObjects"]]
        classes = {self.find(source)["storageClass"] for source in names}
        for source in asked["sourceObjects"]:
            self.check(source["name"], source.get("objectPreconditions", {}))
        self.check(name, query)
        if len(names) > 32 or classes != {asked["destination"].get("storageClass", "STANDARD")}:
            raise Refusal(400, "Cannot compose more than 32 objects, or objects of different storage classes.")
        made = self.put(name, b"".join(map(self.data.get, names)), asked["destination"], query.get("kmsKeyName"))
        for source in names if asked.get("deleteSourceObjects") else ():
            del self.data[source], self.resources[source]
        return made

    def rewrite(self, source, name, query, properties):
        self.check(name, query)
        if "rewriteToken" not in query:
            return {"done": False, "rewriteToken": "more"}
        properties["md5Hash"] = self.find(source).get("md5Hash")
        return {
            "done": True,
            "resource": self.put(name, self.data[source], properties, query.get("destinationKmsKeyName")),
        }

    def listing(self, query):
        prefix, start = query.get("prefix", ""), int(query.get("pageToken", 0))
        names = [*self.resources, *(self.folders if query.get("includeFoldersAsPrefixes") else ())]
        below = (name[len(prefix) :].partition("/") for name in names if name.startswith(prefix) and name != prefix)
        children = sorted({prefix + name + slash for name, slash, _ in below})
        shown = children[start : start + PAGE]
        items = [dict(self.resources[name]) for name in shown if not name.endswith("/")]
        for item in items:
            if item["kmsKeyName"]:
                item.pop("md5Hash", None)
        page = {"kind": "storage#objects", "items": items, "prefixes": [name for name in shown if name.endswith("/")]}
        return page | ({"nextPageToken": str(start + PAGE)} if children[start + PAGE :] else {})

    def delete_folder(self, name):
        if name not in self.folders:
            raise Refusal(404 if self.hierarchical else 409, "No such folder.")
        if any(other != name and other.startswith(name) for other in (*self.folders, *self.resources)):
            raise Refusal(409, "The folder you tried to delete is not empty.")
        self.folders.remove(name)

    def answer(self, method, url, headers, body, flip):
        query = dict(parse_qsl(url.query))
        match method, [unquote(part) for part in url.path.partition("/b/bucket/")[2].split("/")]:
            case "GET", ["storageLayout"]:
                kind = "zone" if self.zonal else "region"
                return {"locationType": kind, "hierarchicalNamespace": {"enabled": self.hierarchical}}
            case "GET", ["o"]:
                return self.listing(query)
            case "POST", ["o"]:
                return self.insert(query, body, flip)
            case "POST", ["o", name, "compose"]:
                return self.compose(name, query, json.loads(body))
            case "POST", ["o", source, "rewriteTo", "b", "bucket", "o", name]:
                return self.rewrite(source, name, query, json.loads(body))
            case "DELETE", ["folders", name]:
                return self.delete_folder(name)
            case "DELETE", ["o", name]:
                self.find(name)
                self.check(name, query)
                del self.resources[name]
                self.deleted_bytes += len(self.data.pop(name))
                return None
            case "GET", ["o", name] if query.get("generation") in (None, self.find(name)["generation"]):
                if query.get("alt") != "media":
                    return self.resources[name]
                first, _, last = headers.get("Range", "bytes=0-").removeprefix("bytes=").partition("-")
                return self.data[name][int(first) : int(last) + 1 if last else None]
        raise Refusal(404, "Not found.")


@contextlib.contextmanager
def gcs_bucket():
    """Yields the bucket `gs://bucket`. Its `options` lead there."""
    bucket, turn = Bucket(), threading.Lock()

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def serve(self):
            body, request = (
                self.rfile.read(int(self.headers.get("Content-Length", 0))),
                Request(self.command, self.path),
            )
            bucket.log.append(request)
            spoil = bucket.fault(request)
            try:
                if isinstance(spoil, tuple):
                    raise Refusal(*spoil)
                with turn:
                    status, reply = (
                        200,
                        bucket.answer(self.command, urlsplit(self.path), self.headers, body, spoil == "flip"),
                    )
            except Refusal as refusal:
                status, reply = refusal.args[0], {"error": dict(zip(("code", "message"), refusal.args, strict=True))}
            self.close_connection = spoil in ("cut", "lose")
            if spoil != "lose":
                content = json.dumps(reply).encode() if isinstance(reply, dict) else reply or b""
                self.send_response_only(status)
                self.send_header("Content-Length", str(len(content)))
                self.end_headers()
                self.wfile.write(content[: len(content) // 2] if spoil == "cut" else content)

        do_GET = do_POST = do_DELETE = serve

        def log_message(self, *arguments):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 256

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        bucket.options = {"token": "anon", "endpoint_url": f"http://127.0.0.1:{server.server_port}"}
        try:
            yield bucket
        finally:
            server.shutdown()
