"""Walks the manual's table of frameworks: a run goes from each to each other, and ends with the state it began with."""

import functools
import itertools
import json
import re

import pytest
import torch

import shardflow
from tests.families.test_models import DEEPSEEK, MODELS, QWEN_MOE, TEXT, WITHOUT_FAMILY
from tests.support import dcp
from tests.support.cases import assert_same_bits
from tests.support.paths import ROOT

STEP, MOMENTS = 5, ("exp_avg", "exp_avg_sq")
CONFIGS = MODELS | {
    "llama": TEXT | {"tie_word_embeddings": True},
    "qwen2": TEXT,
    "qwen3_moe": QWEN_MOE,
    "deepseek_v3": DEEPSEEK | {"q_lora_rank": 10, "first_k_dense_replace": 1},
    "olmoe": WITHOUT_FAMILY["olmoe"],
}
#: These cells are not slow. Between them they read and write each framework.
RING = set(itertools.pairwise(["deepspeed", "torchtitan", "verl", "megatron", "dcp", "deepspeed"]))


def table():
    """For each model, whether each format has it. OLMoE stands for the models that have no family."""
    text = (ROOT / "docs" / "formats.md").read_text()
    header, _, *rows = re.search(r"^\| Family \|.*?\n\n", text, re.MULTILINE | re.DOTALL)[0].strip().splitlines()
    formats, cells = re.findall(r"`(\w+)`", header), [row.strip("|").split("|") for row in rows]
    return {
        model: {format: cell.strip() == "yes" for format, cell in zip(formats, rest, strict=True)}
        for models, *rest in cells
        for model in re.findall(r"`(\w+)`", models) or ["olmoe"]
    }


def moves():
    for model, has in table().items():
        for pair in itertools.permutations([format for format in has if has[format]], 2):
            yield pytest.param(model, *pair, marks=[] if model == "qwen3_moe" and pair in RING else pytest.mark.slow)


@functools.cache
def trained(model_type):
    """A transformers model, and its state dict with that of an AdamW whose values all differ."""
    import transformers

    config = transformers.AutoConfig.for_model(model_type, **json.loads(json.dumps(CONFIGS[model_type])))
    model = transformers.AutoModelForCausalLM.from_config(config)
    torch.manual_seed(0)
    weights = {name: tensor.normal_() for name, tensor in model.state_dict().items()}
    named = dict(model.named_parameters())
    state = {
        name: {"step": torch.tensor(float(STEP))} | {moment: torch.rand_like(tensor) for moment in MOMENTS}
        for name, tensor in named.items()
    }
    settings = {"lr": 0.01, "betas": (0.9, 0.95), "eps": 1e-8}
    matrices = [name for name, tensor in named.items() if tensor.dim() > 1 and not name.endswith("bias")]
    groups = [
        settings | {"params": matrices, "weight_decay": 0.1},
        settings | {"params": [name for name in named if name not in matrices], "weight_decay": 0.0},
    ]
    return model, {"model": weights, "optimizer": {"state": state, "param_groups": groups}, "step": STEP}


def move(source, out, format, dp=2, **settings):
    shardflow.reshape(source, out, format=format, hf="auto", dp=dp, format_settings=settings)
    return out


@pytest.fixture(scope="module")
def run_in(tmp_path_factory):
    @functools.cache
    def make(model_type, format):
        folder = tmp_path_factory.mktemp("run") / format
        if format != "dcp":
            return move(make(model_type, "dcp"), folder, format, dp=3)
        model, state = trained(model_type)
        model.config.save_pretrained(dcp.save(state, folder))
        return folder

    return make


@pytest.mark.parametrize(("model", "source", "target"), list(moves()))
def test_a_run_moves_with_its_masters_moments_and_step(run_in, model, source, target, tmp_path):
    settings = {}
    if (model, source, target) == ("olmoe", "deepspeed", "verl"):  # Neither a family nor ZeRO's groups give the order.
        settings["parameter_order"] = str(tmp_path / "order.json")
        (tmp_path / "order.json").write_text(json.dumps(list(dict(trained(model)[0].named_parameters()))))
    out = move(run_in(model, source), tmp_path / "out", target, **settings)
    assert shardflow.inspect(out).step == STEP
    result, wanted = shardflow.verify(run_in(model, source), out), trained(model)[1]
    assert result.equal
    assert [one for one in result.not_compared if one.tensor] == []

    found = dcp.load(out if target == "dcp" else move(out, tmp_path / "back", "dcp"))
    assert_same_bits(found["model"], wanted["model"])
    for key in (*MOMENTS, "step"):
        assert_same_bits(*({n: s[key] for n, s in one["optimizer"]["state"].items()} for one in (found, wanted)))
    for group in found["optimizer"]["param_groups"]:
        assert (group["lr"], tuple(group["betas"]), group["eps"]) == (0.01, (0.9, 0.95), 1e-8)


@pytest.mark.parametrize(("model", "source"), [("olmoe", "dcp"), ("qwen3_moe", "deepspeed")])
def test_verl_gets_the_moments_of_two_groups_in_the_model_s_order(run_in, model, source, tmp_path):
    settings, (built, state) = {"fsdp_version": 1, "use_orig_params": True}, trained(model)
    shardflow.reshape(run_in(model, source), tmp_path, format="verl", dp=1, format_settings=settings)
    found = torch.load(tmp_path / "optim_world_size_1_rank_0.pt")["state"]
    wanted = {at: state["optimizer"]["state"][name]["exp_avg"] for at, (name, _) in enumerate(built.named_parameters())}
    assert_same_bits({at: own["exp_avg"] for at, own in found.items()}, wanted)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "target"), [(model, format) for model, has in table().items() for format in has if not has[format]]
)
def test_a_framework_that_lacks_the_family_is_refused(run_in, model, target, tmp_path):
    with pytest.raises(shardflow.CheckpointError, match=f"{model} model cannot be written for {target}"):
        move(run_in(model, "dcp"), tmp_path / "out", target)
