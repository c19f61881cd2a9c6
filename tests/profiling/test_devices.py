"""Memory, FLOPs, custom collectives, servers' steps, Nsight's export, and device events that are damaged or absent."""

import contextlib
import json
import sqlite3

import pytest

from shardflow import CheckpointError
from tests.support.traces import MS, Script, recorded, report_on

START = 1_400_000_000 * MS


def report_of(script, folder):
    return report_on(script.save(folder / "trace.json"))


def test_peak_memory_stands_beside_the_capacity_of_its_device(tmp_path):
    script = Script().step(1, 0, 100).kernel("gemm", 0, 100, arguments={"device": 1})
    script.header["deviceProperties"] = [{"id": n, "name": f"GPU {n}", "totalGlobalMem": 1000 + n} for n in (0, 1)]
    for device_type, device, allocated, reserved in [(1, 1, 300, 400), (1, 1, 200, 950), (0, -1, 5000, 0)]:
        sizes = {
            "Device Type": device_type,
            "Device Id": device,
            "Total Allocated": allocated,
            "Total Reserved": reserved,
        }
        script.events.append(json.dumps({"ph": "i", "name": "[memory]", "ts": 0, "args": sizes}))
    (rank,) = report_of(script, tmp_path).ranks
    memory = rank.memory
    assert (rank.device, memory.peak_allocated_bytes, memory.peak_reserved_bytes) == ("GPU 1", 300, 950)
    assert memory.capacity_bytes == 1001


def test_the_peak_of_a_recorded_trace():
    memory = report_on(recorded("ddp-large-v100")[0]).ranks[0].memory
    assert (memory.peak_allocated_bytes, memory.peak_reserved_bytes) == (6_629_508_096, 12_782_141_440)


def test_flops_are_held_against_the_time_of_their_own_kernels(tmp_path):
    script = Script().step(1, 0, 10_000).kernel("relu", 9000, 10_000, arguments={"External id": 9})
    shapes = {
        "mm": [[100, 200], [200, 300]],
        "addmm": [[50], [10, 20], [20, 50], [], []],
        "bmm": [[7, 2, 3], [7, 3, 4]],
    }
    for number, (name, inputs) in enumerate([*shapes.items(), ("mm", [[], "x"])], 1):
        script.event(
            "cpu_op", f"aten::{name}", number, number + 1, arguments={"External id": number, "Input Dims": inputs}
        )
        script.kernel("gemm", 1000 * number, 1000 * number + 500, arguments={"External id": number})
    products = report_of(script, tmp_path).ranks[0].matrix_products
    assert (products.operators, products.flops, products.time_ns) == (3, 12_000_000 + 20_000 + 336, 1500)
    assert products.tflops_per_s == 8.014


@pytest.mark.parametrize(
    "name",
    [
        "void (anonymous namespace)::multimem_all_reduce_kernel<c10::BFloat16, 16>(c10::BFloat16*, unsigned long)",
        "void vllm::cross_device_reduce_1stage<__nv_bfloat16, 8>(vllm::RankData*)",
        "void vllm::cross_device_reduce_2stage<__nv_bfloat16, 8>(vllm::RankData*)",
        "void (anonymous namespace)::two_shot_all_reduce_kernel_inplace<float, 16, 8>(float**)",
        "void flashinfer::trtllm_allreduce_fusion::allreduce_fusion_kernel_oneshot_lamport<1>(Params)",
    ],
)
def test_a_custom_all_reduce_is_communication(tmp_path, name):
    inputs = {"Input Dims": [[640], [], []], "Input type": ["c10::BFloat16", "", ""]}
    script = Script().step(1, 0, 1000).event("cpu_op", "symm_mem::multimem_all_reduce_", 5, 20, arguments=inputs)
    script.kernel(name, 100, 400, launched=10).kernel("void softmax<BlockAllReduce<float>>(float*)", 500, 700)
    report = report_of(script, tmp_path)
    assert (report.ranks[0].total.communication_ns, report.ranks[0].total.computation_ns) == (300, 200)
    assert [(row.type, row.count, row.bytes) for row in report.collectives] == [("all_reduce", 1, 1280)]


def test_a_servers_step_lasts_until_its_kernels_end(tmp_path):
    script = Script()
    for start in (0, 1000):
        script.event("user_annotation", "execute_context_0(0)_generation_32(32)", start, start + 100)
        script.event("user_annotation", "step[DECODE bs=32]", start + 5, start + 95)
        script.kernel("gemm", start + 50, start + 800, launched=start + 10)
    report = report_of(script, tmp_path)
    assert [(step.step, step.step_ns, step.computation_ns) for step in report.ranks[0].steps] == [
        (0, 800, 750),
        (1, 800, 750),
    ]
    assert report.warnings == []


def test_a_category_that_is_skipped_is_named_and_nothing_is_concluded(tmp_path):
    script = (
        Script().step(1, 0, 900 * MS).event("cpu_op", "aten::mm", 0, MS).event("mtia_ccp_events", "job", MS, 899 * MS)
    )
    report = report_of(script, tmp_path)
    assert "1 event of category mtia_ccp_events" in report.warnings[0]
    assert (report.causes, [one.title for one in report.findings if one.level == "problem"]) == ([], [])


def busy(steps=4, change=lambda step, index, start, end: (start, end)):
    """Steps of 100 ms, each with ten kernels of 9.9 ms. `change` gives a kernel's times, or None to lose its record."""
    script = Script()
    for step in range(steps):
        script.step(step, START + step * 100 * MS, START + (step + 1) * 100 * MS)
        for index in range(10):
            start = START + (10 * step + index) * 10 * MS
            times = change(step, index, start, start + 9_900_000)
            script.kernel("gemm", *(times or (0, 0)), launched=start, arguments={"stream": 7})
            if times is None:
                script.events.pop()
    return script


@pytest.mark.parametrize(
    ("change", "lost", "words"),
    [
        (lambda step, index, *times: times if step < 2 else (0, 9_900_000), [2, 3], "20 events whose time is zero"),
        (lambda step, index, *times: times if step >= 2 else None, [0, 1], "20 launched kernels left no record"),
    ],
    ids=["zeroed", "dropped"],
)
def test_steps_without_their_kernels_are_left_out_of_the_averages(tmp_path, change, lost, words):
    report = report_of(busy(change=change), tmp_path)
    assert (report.ranks[0].unreliable_steps, report.per_step.idle_ns, report.causes) == (lost, MS, [])
    assert words in report.warnings[0]


def test_launches_without_any_kernel_give_no_cause(tmp_path):
    report = report_of(busy(change=lambda *_: None), tmp_path)
    assert (report.causes, report.findings[0].title) == ([], "No cause can be named")
    assert "lacks device events" in report.warnings[0]


@pytest.mark.parametrize(("damaged", "extra"), [((1, 4), 100_000), ((3, 9), 0)], ids=["covering", "last"])
def test_a_kernel_of_an_impossible_duration_is_cut_short(tmp_path, damaged, extra):
    script = busy(
        change=lambda step, index, start, end: (start, start + 1600 * MS if (step, index) == damaged else end)
    )
    report = report_of(script, tmp_path)
    assert report.kernels[0].time_ns == 40 * 9_900_000 + extra
    assert "1 kernel of an impossible duration, up to 1.60 s" in report.warnings[0]


def test_a_step_or_a_loader_of_an_impossible_duration_is_no_cause(tmp_path):
    script = busy().step(1, START + 100 * MS, START + 9000 * MS)
    script.event("user_annotation", "enumerate(DataLoader)#_Iter.__next__", START, START + 5000 * MS)
    report = report_of(script, tmp_path)
    assert (report.per_step.step_ns, "data_loading" in report.ranks[0].activities_ns) == (100 * MS, False)
    assert ["impossible duration" in warning for warning in report.warnings] == [True, True]


def test_a_last_step_that_outlasts_the_recording_is_no_stall(tmp_path):
    script = busy().step(3, START + 300 * MS, START + 9000 * MS)
    report = report_of(script.event("Trace", "PyTorch Profiler (0)", START, START + 400 * MS), tmp_path)
    assert (report.per_step.step_ns, report.causes) == (100 * MS, [])
    assert "impossible duration" in report.warnings[0]


@pytest.mark.parametrize(("category", "name"), [("kernel", "gemm"), ("cpu_op", "aten::mm")])
def test_zeroed_work_that_no_launch_places_is_no_stall(tmp_path, category, name):
    script = Script()
    for step in range(4):
        start = START + step * 200 * MS
        moment = start if step < 2 else 0
        script.step(step, start, start + 200 * MS).event(category, name, moment, moment + 200 * MS)
    report = report_of(script, tmp_path)
    assert (report.causes, report.ranks[0].unreliable_steps[-2:]) == ([], [2, 3])


def nsight_export(path):
    """Two processes with a GPU each, in the tables of `nsys export`. The second is 30 ms late in each of four steps."""
    with contextlib.closing(sqlite3.connect(path)) as database, database:
        database.executescript("""
            CREATE TABLE StringIds (id INTEGER PRIMARY KEY, value TEXT);
            INSERT INTO StringIds VALUES (1, 'gemm'), (2, 'ncclDevKernel_AllReduce_Sum'), (3, 'cudaLaunchKernel_v7000');
            CREATE TABLE CUPTI_ACTIVITY_KIND_KERNEL
                (start, end, deviceId, streamId, correlationId, globalPid, shortName);
            CREATE TABLE CUPTI_ACTIVITY_KIND_RUNTIME (start, end, globalTid, correlationId, nameId);
            CREATE TABLE NVTX_EVENTS (start, end, text, textId, globalTid);
        """)
        for device, step in ((device, step) for device in (0, 1) for step in range(4)):
            process, start = (1 << 48) + (100 + device << 24), step * 100 * MS
            begun = start + 30 * MS * device
            ranges = [(start, start + 100 * MS, f"step {step}"), (start, begun, "data_loading"), (start, None, "mark")]
            database.executemany(f"INSERT INTO NVTX_EVENTS VALUES (?, ?, ?, NULL, {process + 5})", ranges)
            for name, span in ((1, (begun, begun + 60 * MS)), (2, (begun + 60 * MS, start + 100 * MS))):
                link = 2 * step + name
                kernel, launch = (*span, device, link, process, name), (span[0], span[0] + 9, process + 5, link)
                database.execute("INSERT INTO CUPTI_ACTIVITY_KIND_KERNEL VALUES (?, ?, ?, 7, ?, ?, ?)", kernel)
                database.execute("INSERT INTO CUPTI_ACTIVITY_KIND_RUNTIME VALUES (?, ?, ?, ?, 3)", launch)
    return path


def test_each_gpu_of_an_nsight_export_is_a_rank(tmp_path):
    nsight_export(tmp_path / "run.sqlite")
    with contextlib.closing(sqlite3.connect(tmp_path / "mlflow.sqlite")) as other:
        other.execute("CREATE TABLE runs (name)")
    report = report_on(tmp_path)
    totals = [(rank.total.computation_ns, rank.total.communication_ns) for rank in report.ranks]
    assert totals == [(240 * MS, 160 * MS), (240 * MS, 40 * MS)]
    assert [(one.cause, one.ranks, one.lost_ns) for one in report.causes] == [("data_loading", [1], 120 * MS)]
    assert (report.ignored, report.warnings) == (["mlflow.sqlite"], [])


def test_an_export_that_is_cut_off_says_what_to_do(tmp_path):
    path = nsight_export(tmp_path / "run.sqlite")
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(CheckpointError, match=r"run\.sqlite is damaged .* export it again"):
        report_on(path)
