"""Where a fix has changed what a job writes, the first release's result is still the job's own."""

import shutil

import pytest

import shardflow
from tests.support import released
from tests.support.cases import files_in
from tests.support.paths import TESTS

SOURCES = {
    "averaged weights": "reported/ema-in-dcp/input",
    "Megatron, then read as DCP": "megatron/mixtral_ep2_weights/checkpoint/iter_0000003",
}


@pytest.mark.parametrize("case", SOURCES)
def test_it_stays_unchanged_with_a_warning_until_the_source_or_an_option_changes(case, tmp_path):
    source, out = shutil.copytree(TESTS / "data" / SOURCES[case], tmp_path / "iter_0000003"), tmp_path / "out"
    released.run("export", source, out)
    before = files_in(out)
    again = shardflow.export(source, out)
    assert again.status == "unchanged" and "--overwrite" in again.warnings[-1]
    with pytest.raises(shardflow.DestinationError):
        shardflow.export(source, out, dtype="fp16")
    (source / ".metadata").touch()
    with pytest.raises(shardflow.DestinationError):
        shardflow.export(source, out)
    assert files_in(out) == before
    assert shardflow.export(source, out, overwrite=True).status == "written"
    assert shardflow.verify(source, out).equal
