"""Megatron's recorded cases, and real Megatron on CPU, imported once and asked to train or to resume many times."""

import contextlib
import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

from safetensors.torch import load_file

import shardflow
from tests.support.cases import assert_same_bits
from tests.support.oracle import Oracle

CASES = Path(__file__).parents[1] / "data" / "megatron"
SCRIPT = Path(__file__).parents[1] / "oracle" / "make_megatron_checkpoint.py"


@contextlib.contextmanager
def start_megatron(folder):
    log, pipe = folder / "megatron.log", subprocess.PIPE
    with (
        log.open("a") as errors,
        subprocess.Popen([sys.executable, SCRIPT, "--serve"], stdin=pipe, stdout=pipe, stderr=errors, text=True) as job,
    ):
        yield Oracle(job, log)


def printed_flags(result):
    (note,) = (note for note in result.notes if note.startswith("Start Megatron"))
    return shlex.split(note.partition("and: ")[2])


def assert_verifies(source, result, weights_only=False):
    """No tensor may lack a counterpart but random states, the Trainer's arguments, and copies of the masters."""
    skipped = [one.name for one in shardflow.verify(source, result).not_compared if one.tensor]
    skipped = [name for name in skipped if not (weights_only and re.search("optim|^_extra_state", name))]
    assert [name for name in skipped if not re.match("weight/|model.safetensors|training_args|.*rng", name)] == []


def recorded(case):
    """The live tensors of a case's folder, and its settings."""
    return load_file(case / "expected.safetensors"), json.loads((case / "case.json").read_text())


def assert_reads_as(source, tensors, out):
    """Export the weights, and then the optimizer if there is one, and compare both with a job's live tensors."""
    by_role = {}
    for key, tensor in tensors.items():
        role, name = key.split("/")
        by_role.setdefault(role, {})[name] = tensor
    buffers = by_role.pop("buffer", {})
    shardflow.export(source, out / "weights")
    assert_same_bits(load_file(out / "weights" / "model.safetensors"), by_role.pop("weight") | buffers)
    if by_role:
        shardflow.export(source, out / "all", with_optimizer=True)
        assert_same_bits(load_file(out / "all" / "model.safetensors"), by_role.pop("fp32") | buffers)
        states = load_file(out / "all" / "optimizer" / "optimizer.safetensors")
        moments = {f"{role}/{name}": tensor for role, held in by_role.items() for name, tensor in held.items()}
        assert_same_bits({key: tensor for key, tensor in states.items() if not key.startswith("step/")}, moments)
