"""Runs the released code in a process of its own, so that today's code can be given what it leaves behind."""

import functools
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

COMMIT = "42268b4"
#: Where a job can be stopped: with half of its bytes written, or once it has published its first file.
MOMENTS = ["merging", "publishing"]

_JOB = """
import json, os, sys
import shardflow
from shardflow.storage import urls
from shardflow.transfer import progress

assert os.path.samefile(os.path.dirname(shardflow.__file__), "shardflow"), shardflow.__file__
verb, source, destination, stop, options = json.load(sys.stdin)

def interrupt():
    raise KeyboardInterrupt

if stop == "merging":
    progress.listener.set(lambda done, total: done > total / 2 and interrupt())
if stop == "publishing":
    kind = type(urls.open_store(destination, options.get("destination_options")))
    first = [kind.complete]

    def complete(*arguments):
        try:
            call = first.pop()
        except IndexError:
            interrupt()
        call(*arguments)
        interrupt()

    kind.complete = complete
try:
    getattr(shardflow, verb)(source, destination, **options)
except KeyboardInterrupt:
    assert stop
else:
    assert not stop, "The job ended before it was stopped."
"""


@functools.cache
def _unpacked():
    """The folder lasts as long as this process."""
    command = ["git", "-C", str(Path(__file__).parents[2]), "archive", COMMIT, "shardflow", "flows", "tasks", "configs"]
    try:
        archive = subprocess.run(command, capture_output=True, check=True).stdout
    except (FileNotFoundError, subprocess.CalledProcessError):
        pytest.skip(f"The released code is taken from commit {COMMIT}, and git or that commit is absent.")
    folder = tempfile.TemporaryDirectory(prefix="shardflow-released-")
    subprocess.run(["tar", "-x", "-C", folder.name], input=archive, check=True)
    return folder


def folder():
    """Holds the released package."""
    return _unpacked().name


def run(verb, source, destination, stop=None, **options):
    """Calls `shardflow.VERB` with this process's environment. `stop` is one of MOMENTS, or None to let it finish."""
    job = json.dumps([verb, str(source), str(destination), stop, options])
    command, env = [sys.executable, "-c", _JOB], os.environ | {"PYTHONPATH": folder()}
    done = subprocess.run(command, input=job, cwd=folder(), env=env, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
