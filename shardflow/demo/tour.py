"""The demo's steps. Each prints a command, runs it as it is printed, and says what that proved."""

import contextlib
import json
import os
import shlex
import shutil
import tempfile
import textwrap
from collections.abc import Callable
from pathlib import Path

from shardflow.demo.server import starting_server
from shardflow.errors import DestinationError, ShardflowError, StorageError
from shardflow.orchestration import api_is_configured
from shardflow.storage.addresses import local_path
from shardflow.storage.base import SYSTEM_FOLDER

_RANKS, _STEPS = 4, 20
_MARKER = "made-by-shardflow-demo"
#: torch.profiler recorded these in a real DDP job on four CPU ranks, of which one slept in every step.
_TRACES, _SLEEPER = Path(__file__).with_name("traces"), 2


def run_demo(directory: str | None, flows: bool, say: Callable[[str], None], run: Callable[[list[str]], str]) -> None:
    """`run` carries out a command, given its arguments, and returns what it printed."""
    folder, used_before = _claim(directory or tempfile.mkdtemp(prefix="shardflow-demo-"))
    source, reshaped, fsdp, exported, traces, report = (
        folder / name for name in ("checkpoint", "reshaped", "fsdp", "exported", "traces", "report")
    )
    replace = ["--overwrite"] * used_before
    direct = ["--no-prefect"] * api_is_configured()
    embedded = flows and not direct
    as_flow = ["--prefect"] if flows else direct

    def command(*words: str | Path) -> None:
        arguments = list(map(str, words))
        say(f"   $ {shlex.join(['shardflow', *arguments])}")
        say(textwrap.indent(run(arguments).rstrip(), "     "))

    say(f"1. Train a toy model for {_STEPS} steps, and save it as DeepSpeed ZeRO-2 does on {_RANKS} GPUs.")
    with starting_server() if embedded else contextlib.nullcontext(contextlib.nullcontext) as connected:
        from shardflow.demo.training import ToyJob  # Importing torch takes seconds, so the first line comes before it.

        job = ToyJob(_STEPS)
        job.save_like_zero2(source, _RANKS)
        command("inspect", source)
        say("   Proved: shardflow reads the ranks' files as whole tensors, with no GPU, DeepSpeed or model code.")

        say("\n2. Prepare it to resume on 3 GPUs, under ZeRO-3.")
        command("reshape", source, reshaped, "--dp", "3", "--zero-stage", "3", *replace, *direct)
        command("verify", source, reshaped, *direct)
        say("   Proved: the new checkpoint holds the same tensors as the old one.")

        say("\n3. Move it from DeepSpeed to PyTorch's FSDP2, on 2 GPUs.")
        if flows:
            server = "an embedded Prefect server, once it has started" if embedded else "the configured Prefect server"
            say(f"   This step and the next run as flows on {server}.")
        with connected():
            command("reshape", reshaped, fsdp, "--format", "dcp", "--dp", "2", *replace, *as_flow)
            count = job.check_dcp(fsdp)
            say(f"   Proved: torch's dcp.load reads it. All {count} weights and Adam moments equal the trained ones.")

            say("\n4. Export the weights alone, for inference.")
            command("export", fsdp, exported, "--format", "torch", *replace, *as_flow)
            count = job.check_export(exported)
            say(f"   Proved: torch.load reads them. After three conversions, all {count} are the same, bit for bit.")

    say(f"\n5. Find out why a run was slow, from the recorded traces of a job in which rank {_SLEEPER} slept.")
    shutil.copytree(_TRACES, traces, dirs_exist_ok=True, copy_function=shutil.copyfile)
    command("profile", traces, report, "--workers", "1", *replace, *direct)
    _check_report(report)
    say(f"   Proved: the report names rank {_SLEEPER} as the one that held the others up.")
    say(f"\nThe files stay in {folder}. Open the report in a browser:\n{(report / 'report.html').absolute().as_uri()}")


def _claim(directory: str) -> tuple[Path, bool]:
    """The folder, and whether an earlier demo used it."""
    if (path := local_path(directory)) is None:
        raise DestinationError(f"The demo writes to a local folder, not to {directory.partition('://')[0]}://.")
    folder = Path(path).expanduser()
    if str(folder).startswith("-") or ":" in str(folder):  # A command would take it for a flag or a URL.
        folder = folder.absolute()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        used_before = (folder / _MARKER).exists()
        if not used_before and not all(map(SYSTEM_FOLDER.fullmatch, os.listdir(folder))):
            raise DestinationError(f"{folder} is not empty. Give the demo a new folder.")
        (folder / _MARKER).touch()
    except OSError as error:
        raise StorageError(f"Cannot write to {folder}: {error.strerror}.") from error
    return folder, used_before


def _check_report(folder: Path) -> None:
    found = [straggler["rank"] for straggler in json.loads((folder / "report.json").read_bytes())["stragglers"]]
    if found != [_SLEEPER]:
        raise ShardflowError(f"The demo's report names the ranks {found}, and not rank {_SLEEPER} alone.")
