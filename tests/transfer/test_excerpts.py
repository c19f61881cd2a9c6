"""Another process is sent only its unit's excerpt of the plan, and must write the same bytes from it."""

from types import SimpleNamespace

import msgspec
import pytest

import shardflow
from shardflow.transfer.running import tickets
from shardflow.transfer.running.assignments import Assignment, excerpt
from shardflow.transfer.running.worker import Worker
from shardflow.transfer.stored.encoding import encode
from tests.support.cases import DATA, files_in, root_of
from tests.support.synthetic import Model, Settings

MEGATRON = DATA.parent / "megatron/qwen3_moe_ep2_dp2/checkpoint"
FP8 = DATA.parent / "torch_native/qwen3_moe_fp8_block/checkpoint"
JOBS = [
    ("reshape", root_of("z2_bf16_dp3"), {"dp": 5, "zero_stage": 3}),
    ("reshape", root_of("z2_bf16_dp3"), {"format": "dcp", "dp": 4}),
    ("reshape", root_of("pipe_z1_fp32_pp2_tp2_dp1"), {"tp": 1, "pp": 1}),
    ("reshape", root_of("fsdp2_dcp_fp32_dp3"), {"dp": 2}),
    ("export", root_of("fsdp2_dcp_fp32_dp3"), {"with_optimizer": True, "format": "torch"}),
    ("reshape", MEGATRON, {"tp": 2, "ep": 4}),
    ("export", MEGATRON, {"hf": "auto", "quantize": "fp8"}),
    ("reshape", FP8, {"format": "megatron", "dtype": "bf16"}),
    ("migrate", root_of("z2_bf16_dp3"), {}),
]


@pytest.fixture
def sent(monkeypatch):
    """Call it to have every later unit carried out from its excerpt. It returns a list that gains those."""
    carry_out, excerpts = Worker.carry_out, []

    def from_excerpt(worker, work):
        excerpts.append(own := msgspec.msgpack.decode(encode(excerpt(work)), type=Assignment))
        carry_out(worker, own)

    return lambda: monkeypatch.setattr(tickets.Worker, "carry_out", from_excerpt) or excerpts


@pytest.mark.parametrize("memory", ["24KiB", "1MiB"])
@pytest.mark.parametrize(("verb", "source", "options"), JOBS)
def test_excerpts_write_the_same_bytes(verb, source, options, memory, sent, tmp_path):
    getattr(shardflow, verb)(source, tmp_path / "whole", **options)
    excerpts = sent()
    getattr(shardflow, verb)(source, tmp_path / "excerpts", memory=memory, workers=2, **options)
    assert excerpts
    assert files_in(tmp_path / "excerpts") == files_in(tmp_path / "whole")


def test_an_excerpt_holds_only_the_chunks_that_its_unit_reads(sent, tmp_path):
    root = Model([[(2048, 64)] * 2]).save(tmp_path / "source", Settings(2, 3))
    shardflow.reshape(root, tmp_path / "dcp", format="dcp", dp=128)
    shardflow.export(root, tmp_path / "whole", with_optimizer=True)
    excerpts = sent()
    shardflow.export(tmp_path / "dcp", tmp_path / "excerpts", with_optimizer=True, memory="128KiB", workers=8)
    assert shardflow.verify(tmp_path / "excerpts", tmp_path / "whole").tensors == 6
    chunks = [sum(len(tensor.pieces.tiles) for tensor in one.layout.tensors) for one in excerpts]
    assert 6 * 128 <= sum(chunks) <= 6 * 128 + len(excerpts)  # Two units may share the chunk on their border.
    assert not any(file.checksums for one in excerpts for file in one.layout.sources.files)


def test_a_cluster_gets_large_batches_of_units_first_and_single_units_last():
    from shardflow.flows.runtime.merging import _batches

    run, cluster = SimpleNamespace(size_of=lambda units: len(units) * 2**28), SimpleNamespace(threads=lambda: 8)
    batches = list(_batches(range(5000), run, cluster))
    assert [unit for batch in batches for unit in batch] == list(range(5000))
    assert {len(batch) for batch in batches[:250]} == {16}
    assert {len(batch) for batch in batches[-32:]} == {1}
    assert list(_batches(range(3), run, None)) == [[0], [1], [2]]


def test_a_clusters_last_units_are_single_windows():
    from shardflow.transfer.planning.plan import _gathered

    windows = [[number] for number in range(243)]
    units = list(_gathered(windows, per_unit=7, threads=8))
    assert [window for unit in units for window in unit] == list(range(243))
    sizes = list(map(len, units))
    assert sizes == sorted(sizes, reverse=True)
    assert (sizes[0], sizes[-8:]) == (7, [1] * 8)
    assert list(map(len, _gathered(windows, per_unit=7, threads=0))) == [7] * 34 + [5]
