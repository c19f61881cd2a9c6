"""Cluster files, as people and programs write them."""

import json

import numpy as np
import pytest

import shardflow
from shardflow.placement import inputs
from shardflow.placement.cluster.files import parse_free_devices, read_cluster
from tests.support.clusters import CASES, RATES, cluster_file
from tests.support.paths import ROOT

TOPOLOGY = """$ nvidia-smi topo -m
\t\x1b[4mGPU0\tGPU1\tGPU2\tNIC0\tCPU Affinity\tNUMA Affinity\tGPU NUMA ID\x1b[0m
GPU0\t X \tNV12\tSYS\tPXB\t0-23\t0\t\tN/A
GPU1\tNV12\t X \tPIX\tSYS\t0-23\t0\t\tN/A
GPU2\tSYS\tPIX\t X \tSYS\t24-47\t1\t\tN/A
NIC0\tPXB\tSYS\tSYS\t X

Legend:

  X    = Self
  NV#  = Connection traversing a bonded set of # NVLinks
"""


def read(path, free=None):
    return read_cluster(str(path), None if free is None else parse_free_devices(free), {})


def gpus(cluster):
    return [f"{cluster.hosts[device.host].name}:{device.local_id}" for device in cluster.devices]


def rates(cluster):
    return np.where(np.eye(len(cluster.devices)), 0, cluster.bandwidth).tolist()


def paddle_file(folder, change):
    content = json.loads((CASES / "every-op-2x3" / "cluster.json").read_text())
    change(content["machines"])
    (folder / "paddle.json").write_text(json.dumps(content, indent=1))
    return folder / "paddle.json"


def test_the_short_form_with_ranges_racks_units_and_busy_gpus(tmp_path):
    (tmp_path / "c.yaml").write_text(
        "gpus_per_host: 1\nbandwidth: {inside_host: 0.3 TB/s, between_hosts: 200 Gb/s, between_racks: 5}\nhosts:\n"
        "- {name: 'n[09-10]', rack: 1}\n- {name: 1e3, rack: 2, gpus: 3, busy: 1, address: 10.0.0.1}\n"
    )
    cluster = read(tmp_path / "c.yaml")
    assert gpus(cluster) == ["n09:0", "n10:0", "1e3:0", "1e3:2"]
    assert [device.global_id for device in cluster.devices] == [0, 1, 2, 4]
    assert [host.address for host in cluster.hosts] == ["n09", "n10", "10.0.0.1"]
    assert rates(cluster) == [[0, 25, 5, 5], [25, 0, 5, 5], [5, 5, 0, 300], [5, 5, 300, 0]]


@pytest.mark.parametrize(
    ("listed", "hosts"),
    [
        ("gpu[01-02],big7", "gpu01 gpu02 big7"),
        ("a[1,3],b[09-10]", "a1 a3 b09 b10"),
        ("r[1-2]-n[7-8].local", "r1-n7.local r1-n8.local r2-n7.local r2-n8.local"),
        ("a, b", "a b"),
    ],
)
def test_hosts_are_listed_as_slurm_lists_them(listed, hosts, tmp_path):
    (tmp_path / "c.yaml").write_text(f"hosts: {listed}\ngpus_per_host: 1\nbandwidth: {{between_hosts: 1}}")
    assert [host.name for host in read(tmp_path / "c.yaml").hosts] == hosts.split()


def test_names_that_look_like_other_values_stay_text(tmp_path):
    text = "hosts: [007, 1.10, no, 1e3, 12, true, null]\ngpus_per_host: 1\nbandwidth: {between_hosts: 1}"
    (tmp_path / "c.yaml").write_text(text.replace("true, null", "'true'"))
    assert [host.name for host in read(tmp_path / "c.yaml").hosts] == ["007", "1.10", "no", "1e3", "12", "true"]
    (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(shardflow.PlacementError, match=r"hosts\[5\] must be .*text"):
        read(tmp_path / "c.yaml")


@pytest.mark.parametrize(
    "saved",
    [TOPOLOGY.encode(), TOPOLOGY.replace("\x1b", "").expandtabs().replace("\n", "\r\n").encode("utf-16"), None],
    ids=["piped", "copied", "inline"],
)
def test_nvidia_smis_matrix(saved, tmp_path):
    (tmp_path / "a.topo").write_bytes(saved or b"")
    host = {"name": "a", "topology": "a.topo" if saved else TOPOLOGY.replace("\x1b", "")}
    cluster = read(cluster_file(tmp_path, [host], bandwidth={"links": {"SYS": 9}}))
    assert rates(cluster) == [[0, 300, 9], [300, 0, 24], [9, 24, 0]]
    assert "NV 25, PIX 24" in cluster.assumptions[0]


@pytest.mark.parametrize(
    ("free", "expected"),
    [("0,2", "a:0 a:2 b:0"), ([1], "a:1 b:1"), (0, "a:0 b:0"), ("1 - 2", "a:1 a:2 b:1"), ("a:2@b", "a:2 b:0 b:1")],
)
def test_free_devices_never_free_a_busy_one(free, expected, tmp_path):
    assert gpus(read(cluster_file(tmp_path, ["a", {"name": "b", "busy": 2}], 3), free)) == expected.split()


@pytest.mark.parametrize(("free", "message"), [("0,5", "no free GPU 5 on any host"), ("c:0", "no host 'c'")])
def test_free_devices_must_exist(free, message, tmp_path):
    with pytest.raises(shardflow.PlacementError, match=message):
        read(cluster_file(tmp_path), free)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"bandwidth": RATES | {"between_hosts": 0}}, r"line \d+: bandwidth.between_hosts: .* above zero"),
        ({"bandwidth": RATES | {"inside_host": "12,5"}}, "inside_host: a bandwidth is a number"),
        ({"bandwidth": RATES | {"inside_host": "100G"}}, "inside_host: a bandwidth is a number"),
        ({"bandwidth": {"inside_host": 1}}, "'between_hosts' is missing"),
        ({"bandwidth": {"between_hosts": 1}}, "'inside_host' is missing"),
        ({"gpus_per_host": None}, "a has no number of GPUs"),
        ({"hosts": ["a1", "a[1-2]"]}, "'a1' is listed twice"),
        ({"hosts": ["a\nb"]}, "visible text on one line"),
        ({"hosts": [{"name": "a", "busy": [2]}]}, "a has GPUs 0 to 1, not 2"),
        ({"hosts": [{"name": "a", "bussy": [1]}]}, "Did you mean 'busy'"),
        ({"hosts": [{"name": "a", "rack": "x"}, "b"]}, "b has none"),
        ({"hosts": [{"name": "a", "rack": "x"}, {"name": "b", "rack": "y"}]}, "'between_racks' is missing"),
        ({"hosts": ["n[1-8000]"]}, "at most 8,192 GPUs"),
        ({"hosts": ["n[1-8000]-[1-8000]-[1-8000]"]}, "at most 8,192 GPUs"),
        ({"topology": "absent"}, "no file .*absent"),
        ({"topology": TOPOLOGY}, "it has 3 GPUs, and a is said to have 2"),
        ({"topology": TOPOLOGY.partition("GPU2\tSYS")[0]}, "cut short"),
        ({"topology": TOPOLOGY.replace("PIX", "ERR")}, "GPU1 to GPU2 is 'ERR'"),
    ],
)
def test_a_fault_in_the_short_form_is_named(changes, message, tmp_path):
    with pytest.raises(shardflow.PlacementError, match=message):
        read(cluster_file(tmp_path, **changes))


@pytest.mark.parametrize("large", [False, True])
def test_paddles_form_has_directed_links_and_a_default_for_missing_ones(large, tmp_path, monkeypatch):
    def change(machines):
        machines[0]["links"][0]["bandwidth"] = "42"
        del machines[0]["links"][1]
        machines[0]["links"].append({"source_global_id": 0, "target_global_id": 6, "bandwidth": 1})
        machines[0]["devices"].reverse()
        machines[1]["busy"] = [0, 1]

    monkeypatch.setattr(inputs, "_LARGE", 0 if large else 10**9)
    cluster = read(paddle_file(tmp_path, change))
    assert gpus(cluster) == ["node0:0", "node0:1", "node0:2", "node1:2"]
    assert rates(cluster)[:2] == [[0, 42, 24, 12.5], [235, 0, 235, 12.5]]
    assert "1 directed pair of GPUs, such as from 0 to 2" in cluster.warnings[0]


@pytest.mark.parametrize(
    ("part", "changes", "message"),
    [
        ("links", {"target_global_id": 99}, r"machines\[1\].links\[1\]: .* target_global_id is 99, and no device"),
        ("links", {"source_global_id": None}, "source_global_id is None"),
        ("links", {"bandwidth": 0}, r"line \d+: machines\[1\].links\[1\]: the link from 3 to 1: .* above zero"),
        ("links", {"bandwidth": -1}, "above zero"),
        ("links", {"bandwidth": "NaN"}, "a bandwidth is a number"),
        ("links", {"target_global_id": 0, "bandwidth": 7}, "an earlier link has 12.5 GB/s"),
        ("devices", {"global_id": 0}, "global_id 0 too"),
        ("devices", {"local_id": 0}, "local_id 0 too"),
        ("devices", {"type": "GUP"}, r"devices\[1\].type must be"),
    ],
)
def test_a_fault_in_paddles_form_is_named(part, changes, message, tmp_path):
    with pytest.raises(shardflow.PlacementError, match=message):
        read(paddle_file(tmp_path, lambda machines: machines[1][part][1].update(changes)))


def test_the_commented_example_means_what_its_comments_say():
    cluster = read(ROOT / "configs" / "clusters" / "racks.yaml")
    names = gpus(cluster)
    assert len(names) == 3 * 8 + 4 + 4
    pairs = {
        ("gpu01:0", "gpu01:1"): 300,
        ("gpu01:0", "gpu07:0"): 25,
        ("gpu01:0", "gpu08:0"): 12.5,
        ("small:0", "small:1"): 4 * 25,
        ("small:0", "small:2"): 14,
    }
    assert {(one, other): rates(cluster)[names.index(one)][names.index(other)] for one, other in pairs} == pairs
