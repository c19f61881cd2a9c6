"""The rank files that real verl saved."""

from safetensors.torch import load_file

from tests.support.paths import ROOT

CASES = ROOT / "tests/data/torch_native"
FLAT = CASES / "verl_fsdp1_llama_dp3"
FSDP2 = CASES / "verl_fsdp2_qwen2_tied_ddp2_fsdp2"
ORIGINAL = CASES / "fsdp1_sharded_tensor_orig_params_dp2"


def actor_of(case):
    return case / "checkpoint/global_step_3/actor"


def recorded(case):
    """The live job's whole tensors, under fp32/, exp_avg/ and exp_avg_sq/."""
    return load_file(case / "expected.safetensors")
