"""Computed tensors: their values, their overflows, and the reads and memory that they take."""

import itertools
import math
import tracemalloc
import zlib

import numpy as np
import pytest
import torch
from msgspec.structs import replace

import shardflow
from shardflow.checkpoint import tiling
from shardflow.checkpoint.layout import Layout, Slice
from shardflow.checkpoint.model import Role, SourceFile, Sources, Tensor
from shardflow.checkpoint.pieces import Whole
from shardflow.storage.urls import open_store
from shardflow.transfer.planning.batching import files_of
from shardflow.transfer.planning.reads import plan_reads
from shardflow.transfer.reading.checksums import Spans
from shardflow.transfer.reading.filling import perform_reads, read_elements
from shardflow.transfer.running.state import RunState
from shardflow.transforms.operations import (
    DEQUANTIZE_FP8,
    DEQUANTIZE_MXFP4,
    FP8_CODES,
    OPERATIONS,
    SUM,
    Operation,
    derive,
)
from tests.support import kills, lookalikes, operations
from tests.support.cases import assert_same_bits, files_in, load_folder

MIB = 1 << 20
BIAS = "sequential.2.attention.dense.bias"


class Files:
    """Stores each array in a file of its own, and reads tensors that are made from them."""

    def __init__(self, folder):
        self.folder, self.sources, self.store, self.spans = folder, Sources(), open_store(str(folder), {}), []

    def put(self, values, dtype=None):
        values, name = np.asarray(values, dtype), str(len(self.sources.files))
        (self.folder / name).write_bytes(values.tobytes())
        file = self.sources.add_file(SourceFile(name, values.nbytes, self.store.stat(name).version))
        return Tensor("t", Role.MASTER, values.dtype.name, values.shape, Whole(file, 0))

    def fill(self, tensor, buffer, scratch, start=0):
        layout, wanted = Layout(self.sources, [tensor]), Slice(0, 0, start, start + buffer.size, tensor.dtype)
        rounds = plan_reads(layout, [wanted], self.store, len(scratch))
        self.spans += perform_reads(layout, rounds, self.store, buffer.view(np.uint8), scratch)

    def read(self, tensor, scratch=MIB, step=None, dtype=None):
        """In windows of `step` elements."""
        buffer, step = np.empty(tensor.numel, dtype or tensor.dtype), step or tensor.numel
        for start in range(0, tensor.numel, step):
            self.fill(tensor, buffer[start : start + step], np.empty(scratch, np.uint8), start)
        return buffer.reshape(tensor.shape)


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.setitem(OPERATIONS, "quantize.v1", operations.EXTRA["quantize.v1"])
    return Files(tmp_path)


@pytest.mark.parametrize(("scratch", "step"), [(64, 997), (MIB // 2, None), (64 * MIB, 100_003)])
def test_terms_are_added_in_order_whatever_the_memory(files, scratch, step):
    count = 3000 if scratch < 100 else 300_000
    large, small = np.random.default_rng(0).normal(size=(2, count)) * [[1e17], [1]]
    terms = np.array([small, large, -large, small], np.float32)  # Any other order keeps more, or less, of `small`.
    found = files.read(tiling.total([files.put(term) for term in terms], 4), scratch, step)
    assert found.tobytes() == (sum(terms.astype(np.float64)) / 4).astype(np.float32).tobytes()


@pytest.mark.parametrize("step", [1, 7, 67])
def test_of_two_nans_the_first_is_kept_wherever_it_lies(files, step):
    first, second = (np.full(67, bits, np.uint32).view(np.float32) for bits in (0x7FC00001, 0xFFC00002))
    assert files.read(tiling.total([files.put(first), files.put(second)]), step=step).tobytes() == first.tobytes()


@pytest.mark.parametrize(
    ("dtype", "value"),
    [("float16", 60_000), ("float32", -3e38), ("float64", 1e308), ("int8", -65), ("uint8", 128), ("int64", 2**62)],
)
def test_a_sum_that_overflows_is_refused(files, dtype, value):
    fits, overflows = files.put([0, value // 2], dtype), files.put([0, value], dtype)
    assert files.read(derive(SUM, [fits] * 2, dtype, [2], divisor=1))[1] == np.array(value // 2 * 2, dtype)
    with pytest.raises(shardflow.CheckpointError, match=r"Computing t \(master\) overflows"):
        files.read(derive(SUM, [overflows] * 2, dtype, [2], divisor=1))


def test_a_mean_may_have_a_sum_that_its_type_cannot_hold(files):
    assert files.read(tiling.total([files.put(60_000, "float16")] * 2, 2)) == 60_000


@pytest.mark.parametrize("dtype", ["float16", "float64"])
def test_infinities_and_nans_of_the_inputs_pass(files, dtype):
    terms = [np.inf, -np.inf, np.inf, np.nan, -0.0], [1, -np.inf, -np.inf, 1, -0.0]
    found = files.read(tiling.total([files.put(term, dtype) for term in terms]))
    np.testing.assert_array_equal(found, [np.inf, -np.inf, np.nan, np.nan, 0])
    assert np.signbit(found[-1])


def test_an_infinite_input_does_not_excuse_its_neighbour_s_overflow(files):
    with pytest.raises(shardflow.CheckpointError, match="gives 120000, which float16 cannot hold"):
        files.read(tiling.total([files.put([np.inf, 60_000], "float16")] * 2))


@pytest.mark.parametrize(("dtype", "top"), [("int8", 127), ("float8_e4m3fn", 448)])
def test_a_box_may_be_widened_to_whole_blocks_of_a_computed_input(files, dtype, top):
    parts = np.random.default_rng(0).normal(size=(2, 320, 256)).astype(np.float32)
    summed = tiling.total([files.put(part) for part in parts])
    blocks = torch.from_numpy(parts[0] + parts[1]).double().view(10, 32, 4, 64)
    codes = (blocks / blocks.abs().amax((1, 3), keepdim=True) * top).view(320, 256)
    wanted = (codes.round() if dtype == "int8" else codes).to(getattr(torch, dtype)).view(torch.uint8).numpy()
    quantized = derive("quantize.v1", [summed], dtype, (320, 256), block=(32, 64), top=top)
    np.testing.assert_array_equal(files.read(quantized, step=20_011, dtype="u1"), wanted)
    assert Spans(span for span in files.spans if span.file == 1).crc(0, parts[1].nbytes) == zlib.crc32(parts[1])
    np.testing.assert_array_equal(files.read(tiling.narrow(quantized, 1, 50, 70), 64, dtype="u1"), wanted[:, 50:70])
    with pytest.raises(shardflow.CheckpointError, match=f"which {dtype} cannot hold"):
        files.read(derive("quantize.v1", [summed], dtype, (320, 256), block=(32, 64), top=2 * top), dtype="u1")


@pytest.mark.parametrize("operation", [DEQUANTIZE_FP8, DEQUANTIZE_MXFP4, FP8_CODES])
def test_any_cut_of_a_block_operation_has_the_values_of_the_whole(files, operation):
    """Namings and tensor parallelism take rows, columns and interleaved rows of a computed tensor."""
    random, shape = np.random.default_rng(0), (608, 900)
    if operation == FP8_CODES:
        tensor = derive(
            operation, [files.put(random.normal(size=shape), "f4")], "float8_e4m3fn", shape, block=(128, 128)
        )
    elif operation == DEQUANTIZE_FP8:
        codes = replace(files.put(random.integers(0, 127, shape), "u1"), dtype="float8_e4m3fn")
        inputs = [codes, files.put(random.random((5, 8)), "f4")]
        tensor = derive(operation, inputs, "bfloat16", shape, block=(128, 128), result="bfloat16")
    else:
        inputs = [files.put(random.integers(100, 150, (900, width)), "u1") for width in (304, 19)]
        tensor = derive(operation, inputs, "bfloat16", shape, transposed=True, result="bfloat16")
    bits = "u1" if operation == FP8_CODES else "u2"
    whole = files.read(tensor, 64 * MIB, dtype=bits)
    for seen in (shape, (304, 2, 900), (4, 152, 3, 300)):
        for axis, size in enumerate(seen):
            start, stop = sorted(random.choice(size + 1, 2, replace=False).tolist())
            found = files.read(tiling.narrow(tiling.view(tensor, seen), axis, start, stop), step=100_003, dtype=bits)
            np.testing.assert_array_equal(found, whole.reshape(seen).take(range(start, stop), axis))


def test_a_sample_of_one_value_reads_its_block_in_one_request(files, reads):
    values = files.put(np.arange(1, 128 * 128 + 1, dtype=np.float32).reshape(128, 128))
    tensor = derive("quantize.v1", [values], "int8", values.shape, block=values.shape, top=100)
    assert read_elements(files.sources, tensor, 8191, 8192, files.store)[0].tolist() == [50]
    assert reads == [values.nbytes]


def test_operands_stay_within_the_scratch_space(files):
    count = 2 * MIB
    tensor = tiling.total([files.put(np.full(count, term, np.float32)) for term in range(4)])
    buffer, scratch = np.empty(count, np.float32), np.empty(4 * MIB, np.uint8)
    tracemalloc.start()
    try:
        files.fill(tensor, buffer, scratch)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (buffer == 6).all()
    assert peak < 1.5 * MIB  # The terms have 32 MiB, and a round's operands 2 MiB.


def test_a_value_whose_inputs_do_not_fit_asks_for_more_memory(files):
    ones = files.put(np.ones((512, 512), np.float32))
    tensor = derive("quantize.v1", [ones], "int8", ones.shape, block=ones.shape, top=127)
    with pytest.raises(shardflow.UsageError, match=r"one value of t takes 1.*Raise --memory"):
        files.read(tensor)
    assert (files.read(tensor, 2 * MIB) == 127).all()


def test_a_faulty_or_unknown_operation_is_refused(files, monkeypatch):
    inputs = [files.put([1.0, 2.0])]
    monkeypatch.setitem(OPERATIONS, "beyond.v1", Operation(lambda *_: [(range(1, 3),)], lambda *_: np.zeros(2)))
    monkeypatch.setitem(OPERATIONS, "short.v1", Operation(lambda _, box: [box], lambda *_: np.zeros(1)))
    with pytest.raises(ValueError, match=r"beyond\.v1 asks for"):
        files.read(derive("beyond.v1", inputs, "float64", [2]))
    with pytest.raises(ValueError, match=r"short\.v1 returned the shape"):
        files.read(derive("short.v1", inputs, "float64", [2]))
    with pytest.raises(shardflow.CheckpointError, match=r"no operation sum\.v2"):
        derive("sum.v2", inputs, "float64", [2])


def test_only_the_files_behind_the_wanted_elements_are_named(files):
    halves = [tiling.concatenate([files.put(np.ones((4, 4))) for _ in range(2)]) for _ in range(2)]
    tensor = tiling.pad(derive("quantize.v1", [tiling.total(halves)], "int8", (8, 4), block=(2, 2), top=1), 0, 9)
    found = [files_of(files.sources, tensor, *span) for span in ((0, 1), (15, 17), (31, 36), (32, 36))]
    assert found == [{0, 2}, {0, 1, 2, 3}, {1, 3}, set()]


@pytest.mark.parametrize(("verb", "options"), [("export", {}), ("reshape", {"tp": 4, "tp_replicas": "first"})])
def test_sums_make_exactly_the_planned_reads_and_no_more_than_copies(verb, options, reads, tmp_path, monkeypatch):
    start = RunState.start  # Before this, the job samples its source to check it.
    monkeypatch.setattr(RunState, "start", lambda *arguments: (reads.clear(), start(*arguments)))
    requests = {}
    for summed in (False, True):
        source = lookalikes.neox(tp=2, parallel_residual=summed).save(tmp_path / f"source-{summed}")
        planned = getattr(shardflow, verb)(source, tmp_path / f"{summed}", dry_run=True, **options)
        getattr(shardflow, verb)(source, tmp_path / f"{summed}", **options)
        assert (len(reads), sum(reads)) == (planned.read_requests, planned.read_bytes)
        requests[summed] = len(reads)
    assert 0 < requests[True] <= requests[False]


def test_verify_and_read_tensor_compute_sums_too(tmp_path):
    model = lookalikes.neox(tp=2, parallel_residual=True)
    source, shards = model.save(tmp_path / "source"), model.blocks[0]["attention.dense.bias"]
    assert torch.equal(shardflow.read_tensor(source, BIAS), sum(shards))
    shardflow.export(source, tmp_path / "out")
    assert shardflow.verify(source, tmp_path / "out").equal
    shards[1][3] += 1
    with pytest.raises(shardflow.CheckpointError, match=rf"{BIAS}.*1 of 32 values differ"):
        shardflow.verify(model.save(tmp_path / "changed"), tmp_path / "out")


def test_an_overflow_names_its_tensor_and_publishes_nothing(tmp_path):
    model = lookalikes.neox(tp=2, parallel_residual=True)
    for shard in model.blocks[0]["attention.dense.bias"]:
        shard[3] = 3e38
    source = model.save(tmp_path / "source")
    with pytest.raises(shardflow.CheckpointError, match=rf"{BIAS}.* overflows"):
        shardflow.export(source, tmp_path / "out")
    assert not files_in(tmp_path / "out", manifest=True)
    with pytest.raises(shardflow.CheckpointError, match=rf"{BIAS}.* overflows"):
        shardflow.read_tensor(source, BIAS)


@pytest.fixture
def quantized(tmp_path, monkeypatch):
    """A torch file with 4-bit codes, their scales and an adapter, and the tensors that its export must hold."""
    rows, columns, rank, (high, wide) = 1000, 1502, 3, operations.BLOCK
    random = torch.Generator().manual_seed(0)
    codes = torch.randint(16, (rows, columns), generator=random, dtype=torch.uint8)
    saved = {
        "codes": codes[:, ::2] | codes[:, 1::2] << 4,
        "scales": torch.rand(math.ceil(rows / high), math.ceil(columns / wide), generator=random).half(),
        "up": torch.randn(rank, rows, generator=random).T,
        "down": torch.randn(rank, columns, generator=random).bfloat16(),
        "weight": torch.zeros(1),
        "bias": torch.randn(rows, generator=random),
    }
    (tmp_path / "source").mkdir()
    torch.save(saved, tmp_path / "source" / "pytorch_model.bin")
    scales = saved["scales"].repeat_interleave(high, 0).repeat_interleave(wide, 1)[:rows, :columns]
    products = (torch.outer(saved["up"][:, at].double(), saved["down"][at].double()) for at in range(rank))
    *_, weight = itertools.accumulate(products, initial=(codes.double() - 8) * scales)
    operations.install(monkeypatch)
    return tmp_path / "source", {"weight": weight.bfloat16(), "bias": saved["bias"]}


@pytest.mark.parametrize(("memory", "workers"), [("512KiB", 2), ("3MiB", 1), ("1GiB", 4)])
def test_an_operation_over_other_types_and_shapes_makes_the_planned_reads(memory, workers, quantized, reads, tmp_path):
    source, wanted = quantized
    planned = shardflow.export(source, tmp_path / "out", memory=memory, workers=workers, dry_run=True)
    reads.clear()
    shardflow.export(source, tmp_path / "out", memory=memory, workers=workers)
    assert (len(reads), sum(reads)) == (planned.read_requests, planned.read_bytes)
    assert_same_bits(load_folder(tmp_path / "out"), wanted)


def test_an_operation_s_export_resumes_after_a_kill(quantized, tmp_path):
    (source, wanted), options = quantized, {"memory": "512KiB", "workers": 1}
    process = kills.PROCESSES.Process(
        target=operations.export_until_killed, args=(source, tmp_path / "out", options, 5)
    )
    process.start()
    assert kills.outcome_of(process) == "killed"
    assert shardflow.export(source, tmp_path / "out", memory="8MiB").units_resumed > 0
    assert_same_bits(load_folder(tmp_path / "out"), wanted)
    assert shardflow.export(source, tmp_path / "out").status == "unchanged"


def test_damage_in_an_operation_s_input_is_found(quantized, tmp_path):
    file = quantized[0] / "pytorch_model.bin"
    data = bytearray(file.read_bytes())
    data[data.index(torch.load(file)["scales"].numpy().tobytes()) + 2000] ^= 1
    file.write_bytes(data)
    with pytest.raises(shardflow.CheckpointError, match="does not match the CRC32"):
        shardflow.export(quantized[0], tmp_path / "out", memory="512KiB")
    assert not files_in(tmp_path / "out", manifest=True)
