import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import shardflow
from shardflow.errors import CheckpointError
from shardflow.transfer.reading.transposing import copy_bits


@pytest.mark.parametrize("dtype", ["u1", "u2", "u4"])
@pytest.mark.parametrize("seed", range(8))
def test_a_copy_between_any_two_views_is_numpys_own(dtype, seed):
    """The views begin at odd places, and the elements around the target stay as they were."""
    rng = np.random.default_rng(seed)
    height, width = [(64, 1031), (1027, 70), (70_001, 67), (701, 1203)][seed % 4]
    stored = np.frombuffer(rng.bytes((height + 3) * (width + 9) * int(dtype[1])), dtype).reshape(height + 3, -1)
    source = stored[2 : 2 + height, rng.integers(9) :][:, :width]
    found = np.full((width + 4, height + 5), 7, dtype)
    expected, inside = found.copy(), np.s_[1 : 1 + width, 3 : 3 + height]
    expected[inside] = source.T
    copy_bits(*((source, found[inside].T) if seed < 4 else (source.T, found[inside])))
    np.testing.assert_array_equal(found, expected)


def saved_transposed(path, dtype):
    bits = np.frombuffer(np.random.default_rng(0).bytes(3001 * 2052), np.uint8).reshape(3001, -1)
    stored = torch.from_numpy(bits.copy()).view(dtype)
    torch.save({"w": stored.T}, path)
    return stored


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.float32])
@pytest.mark.parametrize(("memory", "workers"), [("256MiB", 4), ("8MiB", 2), ("4MiB", 1)])
def test_a_large_transposed_tensor_keeps_every_bit(tmp_path, dtype, memory, workers):
    stored = saved_transposed(tmp_path / "model.pt", dtype)
    shardflow.export(tmp_path / "model.pt", tmp_path / "out", memory=memory, workers=workers, prefect=False)
    found = load_file(tmp_path / "out" / "model.safetensors")["w"]
    assert found.dtype == dtype
    assert torch.equal(found.view(torch.uint8), stored.T.contiguous().view(torch.uint8))


def test_damage_in_a_transposed_tensor_is_noticed(tmp_path):
    saved_transposed(path := tmp_path / "model.pt", torch.bfloat16)
    data = bytearray(path.read_bytes())
    data[5_000_000] ^= 1
    path.write_bytes(data)
    with pytest.raises(CheckpointError, match="CRC"):
        shardflow.export(path, tmp_path / "out", prefect=False)
    assert not (tmp_path / "out" / "model.safetensors").exists()
