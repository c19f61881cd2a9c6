"""Real DeepSpeed on CPU, imported once and asked to train or to resume many times."""

import contextlib
import itertools
import json
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file

from tests.support.cases import assert_same_bits

SCRIPT = Path(__file__).parents[1] / "oracle" / "make_checkpoint.py"
#: DeepSpeed keeps these in the working type or in fp32, depending on the stage and on whether it has loaded.
LOOSE_TYPES = ("momentum_buffer/", "buffer/")
SCALARS = ("step", "samples", "adam_steps", "param_groups", "lr_scheduler", "loss_scale")


class Oracle:
    def __init__(self, process, log):
        self._process, self._log = process, log

    def config(self, out, *arguments):
        """The file with the DeepSpeed config of such a job."""
        self._ask(out, *arguments, "--config-only")
        return out / "ds_config.json"

    def run(self, out, *arguments):
        """The engine's live tensors, and its scalar state and next losses."""
        self._ask(out, *arguments)
        return load_file(out / "expected.safetensors"), json.loads((out / "case.json").read_text())

    def _ask(self, out, *arguments):
        print(json.dumps([str(out), *map(str, arguments)]), file=self._process.stdin, flush=True)
        answer = next((line for line in self._process.stdout if line.startswith("status ")), "it died")
        assert answer.strip() == "status 0", f"DeepSpeed failed:\n{self._log.read_text()[-4000:]}"


@contextlib.contextmanager
def start_oracle(folder, script=SCRIPT):
    log, pipe = folder / "deepspeed.log", subprocess.PIPE
    command = [sys.executable, script, "--serve"]
    with (
        log.open("a") as errors,
        subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=errors, text=True) as process,
    ):
        yield Oracle(process, log)


def assert_resumed(resumed, wanted):
    def widened(tensors):
        loose = {k: t.float() for k, t in tensors.items() if k.startswith(LOOSE_TYPES) and t.is_floating_point()}
        return tensors | loose

    assert_same_bits(widened(resumed[0]), widened(wanted[0]))

    def settled(scalars):
        """The names and the number of the experts' groups depend on EP."""
        groups = scalars.get("param_groups", [])
        experts = [group | {"name": "experts"} for group in groups if str(group["name"]).startswith("ep_size")]
        kinds = [group for group, _ in itertools.groupby(experts)]
        return scalars | {"param_groups": groups[: len(groups) - len(experts)] + kinds}

    keys = [key for key in SCALARS if key in wanted[1]]
    assert {key: settled(resumed[1])[key] for key in keys} == {key: settled(wanted[1])[key] for key in keys}
    assert resumed[1]["next_losses"] == pytest.approx(wanted[1]["next_losses"], abs=0.02)


def slow(*values, id):
    return pytest.param(*values, id=id, marks=pytest.mark.slow)
