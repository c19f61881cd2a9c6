"""The top of a volume is a source or a destination like any other, whatever folders the system keeps there."""

import os
import shutil
import subprocess
import sys

import pytest

import shardflow
from tests.support.cases import root_of
from tests.support.traces import GLOO

SOURCE = root_of("z2_bf16_dp3")
#: Root can open any folder until it gives up these capabilities.
AS_A_USER = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"] if os.geteuid() == 0 else []
JOBS = """
import os, sys
import pytest, shardflow
source = sys.argv[1]
with pytest.raises(PermissionError):
    os.listdir("run/lost+found")
assert shardflow.reshape(source, "run", dp=2).status == "written"
assert shardflow.reshape(source, "run", dp=4, overwrite=True).status == "written"
assert shardflow.reshape(source, "run", dp=4).status == "unchanged"
assert shardflow.migrate("run", "copy").status == "written"
assert shardflow.export("copy", "model").status == "written"
assert shardflow.export("model", "disks", dtype="bf16").status == "written"
for folder in ("run", "copy", "model"):
    assert shardflow.verify(folder).equal and shardflow.verify(source, folder).equal
assert len(shardflow.profile("traces", "report", workers=1).ranks) == 4

os.mkdir("run/private", 0)
with pytest.raises(shardflow.StorageError, match="private: Permission denied"):
    shardflow.migrate("run", "copy")
"""


def test_folders_that_only_root_can_open_stop_no_job(tmp_path):
    shutil.copytree(GLOO, tmp_path / "traces")
    for volume in ("run", "copy", "model", "traces", "report", "disks/one"):
        for name in ("lost+found", ".Trash-1001", "System Volume Information"):
            (tmp_path / volume / name).mkdir(0, parents=True)
    done = subprocess.run(
        [*AS_A_USER, sys.executable, "-c", JOBS, SOURCE], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("name", ["lost+found", ".snapshot", "$RECYCLE.BIN"])
def test_files_in_such_a_folder_do_not_block_a_destination_and_are_never_lost(name, tmp_path):
    (tmp_path / "run" / name).mkdir(parents=True)
    (tmp_path / "run" / name / "#1234").write_text("recovered")
    shardflow.reshape(SOURCE, tmp_path / "run", dp=2)
    shardflow.reshape(SOURCE, tmp_path / "run", dp=4, overwrite=True)
    shardflow.migrate(tmp_path / "run", tmp_path / "copy")
    assert (tmp_path / "copy" / name / "#1234").read_text() == "recovered"
