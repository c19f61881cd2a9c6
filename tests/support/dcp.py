"""DCP checkpoints saved and loaded by torch itself, in one process."""

import contextlib
import dataclasses
import pickle
import shutil
import warnings

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex
from torch.distributed.checkpoint.state_dict import get_state_dict


@contextlib.contextmanager
def _quiet():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # That there is no process group.
        yield


def save(state, folder, **options):
    with _quiet():
        dcp.save(state, storage_writer=dcp.FileSystemWriter(folder, **options), no_dist=True)
    return folder


def load(folder):
    """The nested state dict, through torch's own converter."""
    path = folder.with_name(f"{folder.name}.pt")
    with _quiet():
        dcp_to_torch_save(folder, path)
    return torch.load(path, weights_only=False)


@contextlib.contextmanager
def edited_metadata(folder):
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    yield metadata
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))


def add_tensor(folder, key, tensor):
    """Give a saved checkpoint one more key, in a file of its own."""
    extra = save({key: tensor}, folder.with_name("extra"))
    added = pickle.loads((extra / ".metadata").read_bytes())
    (extra / "__0_0.distcp").rename(folder / "__0_9.distcp")
    shutil.rmtree(extra)
    with edited_metadata(folder) as metadata:
        metadata.state_dict_metadata |= added.state_dict_metadata
        for index, place in added.storage_data.items():
            metadata.storage_data[index] = dataclasses.replace(place, relative_path="__0_9.distcp")


def save_in_boxes(tensor, boxes, folder):
    """`model.weight` in chunks at any corners and of any sizes, as ranks of a larger mesh would save it."""
    cut = [tensor[tuple(slice(at, at + size) for at, size in zip(*box, strict=True))].clone() for box in boxes]
    save({"model": {"weight": tensor}, "parts": cut}, folder)
    with edited_metadata(folder) as metadata:
        places = {index.fqn: place for index, place in metadata.storage_data.items()}
        chunks = [ChunkStorageMetadata(torch.Size(corner), torch.Size(sizes)) for corner, sizes in boxes]
        entry = dataclasses.replace(metadata.state_dict_metadata["model.weight"], chunks=chunks)
        metadata.state_dict_metadata = {"model.weight": entry}
        metadata.storage_data = {
            MetadataIndex("model.weight", corner): places[f"parts.{number}"] for number, (corner, _) in enumerate(boxes)
        }
    return folder


def trained(frozen=False, optimizer=torch.optim.AdamW):
    """A small model with a tie, a norm's buffers and two groups, and its optimizer after two steps."""
    torch.manual_seed(0)
    layers = [torch.nn.Embedding(11, 5), torch.nn.Linear(5, 5), torch.nn.BatchNorm1d(5), torch.nn.Linear(5, 11, False)]
    model = torch.nn.Sequential(*layers)
    model[3].weight = model[0].weight
    model[1].weight.requires_grad = not frozen
    named = [(name, parameter) for name, parameter in model.named_parameters() if parameter.requires_grad]
    groups = [
        {"params": [p for _, p in named if p.dim() > 1], "weight_decay": 0.1},
        {"params": [p for _, p in named if p.dim() == 1], "weight_decay": 0.0},
    ]
    stepping = optimizer(groups, lr=0.01)
    for _ in range(2):
        model(torch.arange(11)).square().mean().backward()
        stepping.step()
        stepping.zero_grad()
    return model, stepping


def training_state(**options):
    return dict(zip(("model", "optimizer"), get_state_dict(*trained(**options)), strict=True))
