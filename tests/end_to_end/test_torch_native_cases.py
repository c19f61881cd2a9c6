"""Each checkpoint that torchtitan, verl or DeepSpeed saved of a transformers model exports as the hub's model."""

import json

import pytest

from tests.support.rank_files import CASES
from tests.support.reported import run
from tests.support.titan import assert_is_the_model, unpack

TRAINING = [case for case in sorted(CASES.iterdir()) if "fp8" not in case.name]


@pytest.mark.parametrize("case", TRAINING, ids=lambda case: case.name)
def test_an_export_has_the_names_values_and_logits_of_save_pretrained(case, tmp_path):
    described = json.loads((case / "case.json").read_text())
    source = unpack(case, tmp_path / "job") if "archive" in described else case / described["checkpoint"]
    config = f"--model-config {case}/hf_config.json" if "torchtitan" in described else ""
    code, said = run(f"shardflow export {source} {tmp_path}/hub --hf auto {config}")
    assert code == 0, said
    assert_is_the_model(tmp_path / "hub", case)
