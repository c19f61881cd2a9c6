"""Mutated zips, pickles and safetensors files give a result or the project's own error, and nothing else.

FUZZ_ROUNDS and FUZZ_SEED choose a longer or another run (`make fuzz`).
"""

import contextlib
import io
import os
import random
import shutil
import struct
import zipfile

import pytest
import torch
from safetensors.torch import save

import shardflow
from tests.support import cases, dcp
from tests.support.cases import model_file, optimizer_file

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", 60))
SEED = int(os.environ.get("FUZZ_SEED", 0))
TELLING = [
    b"\0",
    b"\xff",
    b"\xff" * 4,
    b"\xff\xff\xff\x7f",
    b"\xff" * 8,
    b"-1",
    b"1e99",
    b"null",
    b"[",
    b"{",
    b'"',
    b"../",
]
OPCODES = [
    b"N",
    b"\x88",
    b"}",
    b"]",
    b")",
    b"(",
    b"t",
    b"R",
    b"b",
    b"Q",
    b"0",
    b"2",
    b"K\x00",
    b"J\xff\xff\xff\xff",
    b"h\x02",
]


def mutated(data, chance, region=None):
    data, (low, high) = bytearray(data), region or (0, len(data))
    for _ in range(chance.choice([1, 1, 1, 2, 8])):
        at, word = chance.randrange(low, high), chance.choice(TELLING + OPCODES)
        match chance.randrange(8):
            case 0:
                data[at:at] = word
            case 1:
                del data[at : at + chance.choice([1, 2, 4, 64])]
            case 2:
                data[at : at + len(word)] = word
            case 3:
                data[at : at + 8] = data[chance.randrange(low, high) :][:8]
            case _:
                data[at : at + 1] = bytes([(data[at] if at < len(data) else 0) ^ 1 << chance.randrange(8)])
    return bytes(data)


def in_the_zip(data, chance):
    return mutated(data, chance, chance.choice([(0, 100), (data.index(b"PK\x01\x02"), len(data))]))


def in_the_pickle(data, chance):
    """Zipped again with the right CRC32, or the pickle would never be parsed."""
    result = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(result, "w") as new:
        for name in old.namelist():
            new.writestr(name, mutated(old.read(name), chance) if name.endswith("data.pkl") else old.read(name))
    return result.getvalue()


def in_the_header(data, chance):
    end = 8 + struct.unpack_from("<Q", data)[0]
    header = mutated(data[8:end], chance)
    return (
        mutated(data, chance, (0, end))
        if chance.random() < 0.2
        else struct.pack("<Q", len(header)) + header + data[end:]
    )


def fuzz(source, path, mutate, folder, **reshape):
    original, refusals = path.read_bytes(), 0
    for number in range(ROUNDS):
        path.write_bytes(mutate(original, random.Random(f"{SEED} {number}")))
        try:
            with contextlib.suppress(shardflow.ShardflowError):
                shardflow.validate(source, deep=True)
            shardflow.inspect(source)
            shardflow.export(source, folder / "out", dry_run=number % 4 > 0)
            shardflow.reshape(source, folder / "new", dry_run=True, **reshape)
        except shardflow.ShardflowError:
            refusals += 1
        except Exception as error:
            error.add_note(f"FUZZ_SEED={SEED}, round {number}")
            raise
        shutil.rmtree(folder / "out", ignore_errors=True)
    assert refusals > ROUNDS // 5


@pytest.mark.parametrize("mutate", [in_the_zip, in_the_pickle])
@pytest.mark.parametrize(
    ("case", "pick"),
    [
        ("z2_bf16_dp2_frozen_buffers", model_file),
        ("z2_bf16_dp2_frozen_buffers", lambda tag: optimizer_file(tag, 0)),
        ("z3_fp32_dp2", lambda tag: optimizer_file(tag, 1)),
    ],
    ids=["model", "zero2", "zero3"],
)
def test_rank_files(case, pick, mutate, tmp_path):
    root, tag = cases.copy_of(case, tmp_path)
    fuzz(root, pick(tag), mutate, tmp_path, dp=3)


def test_dcp_metadata(tmp_path):
    weight, boxes = torch.arange(24.0).view(4, 6), [((0, 0), (1, 6)), ((1, 0), (3, 2)), ((1, 2), (3, 4))]
    source = dcp.save_in_boxes(weight, boxes, tmp_path / "source")
    fuzz(source, source / ".metadata", mutated, tmp_path, dp=2)


@pytest.mark.parametrize("mutate", [in_the_zip, in_the_pickle, in_the_header])
def test_weight_files(mutate, tmp_path):
    weights = {
        "a.weight": torch.arange(24.0).view(4, 6),
        "b": torch.ones(3, dtype=torch.bfloat16),
        "n": torch.tensor(7),
    }
    path = tmp_path / ("model.safetensors" if mutate is in_the_header else "model.pt")
    if mutate is in_the_header:
        path.write_bytes(save(weights, {"format": "pt"}))
    else:
        torch.save(weights | {"view": weights["a.weight"].t()[1:]}, path)
    fuzz(path, path, mutate, tmp_path, format="dcp")
