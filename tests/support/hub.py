"""Small model folders as the hub has them."""

import json

from safetensors.torch import save_file

from tests.support.cases import DATA

REPORTED, TORCH_NATIVE = DATA.parent / "reported", DATA.parent / "torch_native"


def save_model(folder, tensors, config=None):
    folder.mkdir(parents=True)
    save_file({name: tensor.contiguous().clone() for name, tensor in tensors.items()}, folder / "model.safetensors")
    if config is not None:
        (folder / "config.json").write_text(json.dumps(config))
    return folder


def config_in(folder):
    return json.loads((folder / "config.json").read_text())
