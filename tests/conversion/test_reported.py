"""Each folder of tests/data/reported is made after a public report of a conversion that went wrong."""

import pytest

from tests.support.reported import REPORTED, things_wrong

#: The cases that still fail. One that passes fails the test until its line is removed.
OPEN = {
    "ulysses",  # Its expected tensors include moments, which its command does not export.
}


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(path.name, marks=[pytest.mark.xfail(strict=True)] * (path.name in OPEN))
        for path in sorted(REPORTED.iterdir())
    ],
)
def test_a_reported_case_has_its_right_outcome(case, tmp_path):
    assert things_wrong(case, tmp_path) == []
