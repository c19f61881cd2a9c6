"""Small model folders as the hub has them."""

import json
import os
import subprocess
import sys

from safetensors.torch import save_file

from tests.support.cases import DATA

REPORTED, TORCH_NATIVE = DATA.parent / "reported", DATA.parent / "torch_native"


def save_model(folder, tensors, config=None):
    folder.mkdir(parents=True)
    save_file({name: tensor.contiguous().clone() for name, tensor in tensors.items()}, folder / "model.safetensors")
    if config is not None:
        (folder / "config.json").write_text(json.dumps(config))
    return folder


def download(name, folder, *patterns):
    """In a process of its own, since the tests' process is offline. It is for slow tests."""
    code = (
        "import sys, huggingface_hub as hub; "
        "hub.snapshot_download(sys.argv[1], local_dir=sys.argv[2], allow_patterns=sys.argv[3:])"
    )
    return _online(code, name, folder, *patterns)


def download_files(name, folder, *files):
    """The same for files that are known by name, which needs no listing of the repository."""
    code = (
        "import sys, huggingface_hub as hub; "
        "[hub.hf_hub_download(sys.argv[1], file, local_dir=sys.argv[2]) for file in sys.argv[3:]]"
    )
    return _online(code, name, folder, *files)


def _online(code, name, folder, *patterns):
    online = {key: value for key, value in os.environ.items() if key != "HF_HUB_OFFLINE"}
    subprocess.run([sys.executable, "-c", code, name, folder, *patterns], env=online, timeout=900, check=True)
    return folder


def config_in(folder):
    return json.loads((folder / "config.json").read_text())
