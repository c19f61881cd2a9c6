"""Real DeepSpeed on CPU, imported once and asked to train or to resume many times."""

import contextlib
import json
import subprocess
import sys
from pathlib import Path

from safetensors.torch import load_file

SCRIPT = Path(__file__).parents[1] / "oracle" / "make_checkpoint.py"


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
def start_oracle(folder):
    log, pipe = folder / "deepspeed.log", subprocess.PIPE
    command = [sys.executable, SCRIPT, "--serve"]
    with (
        log.open("a") as errors,
        subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=errors, text=True) as process,
    ):
        yield Oracle(process, log)
