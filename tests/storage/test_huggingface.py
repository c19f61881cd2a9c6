"""`hf://` sources, through huggingface_hub's own file system: on a loopback stand-in for the Hub, and on the Hub."""

import contextlib
import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from safetensors.numpy import load_file, save

import shardflow


@contextlib.contextmanager
def hub(files):
    """Serves `files` as the repository `team/model`. Yields the storage options, and the ranges that were asked for."""
    ranges = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            path, status, body = self.path.partition("?")[0], 200, b'{"id": "team/model"}'
            if path.endswith("/tree/main"):
                described = ((name, len(data), hashlib.sha1(data).hexdigest()) for name, data in files.items())
                listing = [{"type": "file", "path": name, "size": size, "oid": oid} for name, size, oid in described]
                body = json.dumps(listing).encode()
            elif "/resolve/main/" in path:
                first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
                status, body = 206, files[path.rpartition("/")[2]][first : last + 1]
                ranges.append(len(body))
            self.send_response_only(status)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield {"endpoint": f"http://127.0.0.1:{server.server_port}", "token": False}, ranges
        finally:
            server.shutdown()


def test_only_what_is_wanted_is_read_and_new_weights_of_the_same_size_are_noticed(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)

    def weights(value):
        return {"model.safetensors": save({"a": np.full(8, value, "f4"), "b": np.zeros(1_000_000, "f4")})}

    def export(**flags):
        return shardflow.export("hf://team/model", tmp_path, include="a", source_options=options, **flags).status

    with hub(files := weights(1)) as (options, ranges):
        assert export() == "written"
        assert sum(ranges) < 1_000_000
        assert export() == "unchanged"
        files |= weights(2)
        with pytest.raises(shardflow.DestinationError, match="--overwrite"):
            export()
        assert export(overwrite=True) == "written"
    assert load_file(tmp_path / "model.safetensors")["a"].tolist() == [2] * 8


@pytest.mark.slow
def test_a_model_on_the_hub_exports_as_its_download_reads(cli, tmp_path):
    repository, online = "sentence-transformers/all-MiniLM-L6-v2", os.environ | {"HF_HUB_OFFLINE": "0"}
    cli("export", f"hf://{repository}", tmp_path / "model", env=online)
    download = f"import huggingface_hub as hub; hub.hf_hub_download('{repository}', 'model.safetensors', local_dir='.')"
    subprocess.run([sys.executable, "-c", download], env=online, cwd=tmp_path, check=True)
    written, wanted = (load_file(folder / "model.safetensors") for folder in (tmp_path / "model", tmp_path))
    assert written.keys() == wanted.keys()
    assert all(written[name].tobytes() == tensor.tobytes() for name, tensor in wanted.items())
