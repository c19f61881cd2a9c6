"""Pipeline, tensor-parallel and MoE checkpoints that real DeepSpeed saved, read as whole tensors."""

import pytest

import shardflow
from tests.support import cases
from tests.support.cases import assert_exports, describe, expected, root_of


@pytest.mark.parametrize("memory", ["256MiB", "24KiB"])
@pytest.mark.parametrize("case", cases.MODEL_PARALLEL)
def test_every_case_exports_bit_for_bit(case, memory, tmp_path):
    assert_exports(root_of(case), case, tmp_path, memory=memory)


@pytest.mark.parametrize("case", cases.MODEL_PARALLEL)
def test_inspect_and_working_weights_agree_with_the_live_engine(case, tmp_path):
    info, wanted = shardflow.inspect(root_of(case)), describe(case)
    assert info.topology == shardflow.Topology(wanted["pp"], wanted["tp"], wanted["dp"])
    assert (info.zero_stage, list(info.optimizer_steps), info.warnings) == (wanted["stage"], wanted["adam_steps"], ())
    shardflow.export(root_of(case), tmp_path, working_weights=True)
    cases.assert_same_bits(cases.as_recorded(cases.load_folder(tmp_path), case), expected(case, "weight"))
