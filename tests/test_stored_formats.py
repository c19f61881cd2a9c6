"""What earlier releases stored still opens. A folder here is never written again: a new version gets a new one."""

from pathlib import Path

import shardflow
from tests.support.cases import root_of

STORED = Path(__file__).parent / "data" / "stored"


def test_an_export_with_manifest_and_param_groups_of_version_1():
    assert shardflow.verify(STORED / "export-1").files == 3
    compared = shardflow.verify(root_of("z2_bf16_dp3"), STORED / "export-1")
    assert compared.tensors == 3 * 15 + 1  # Weights and two moments, and the tied head.
    assert shardflow.inspect(STORED / "export-1").optimizer_steps == (3,)
