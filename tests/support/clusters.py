"""Cluster files, lists of ops, and what a placement wrote."""

import json
from pathlib import Path

import shardflow

CASES = Path(__file__).parents[1] / "data" / "placement"
RATES = {"inside_host": 200, "between_hosts": 10}


def cluster_file(folder, hosts=("a", "b"), gpus=2, **more):
    content = {"hosts": list(hosts), "gpus_per_host": gpus, "bandwidth": RATES} | more
    (folder / "cluster.yaml").write_text(json.dumps(content, indent=1))
    return folder / "cluster.yaml"


def op(type, size=1200, **more):
    return {"type": type, "shape": [size], "dtype": "uint8", **more}


def ops_file(folder, ranks):
    (folder / "ops.json").write_text(json.dumps({"ranks": dict(enumerate(ranks))}, indent=1))
    return folder / "ops.json"


def record(folder):
    return json.loads((folder / "placement.json").read_text())


def volumes(folder):
    return {(source, target): size for source, target, size in record(folder)["volumes"]}


def place_case(name, folder, **options):
    given = {"ops": CASES / name / "ops.json", "volumes": "paddle"} | options
    return shardflow.place(CASES / name / "cluster.json", folder, **given)
