"""The namings of Megatron-Core and torchtitan, both ways, against tensors that those frameworks saved."""

import json
import math
from pathlib import Path

import msgspec
import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import load_file, save_file

import shardflow
from shardflow.checkpoint.model import Checkpoint, ParameterGroup, Role, Sources, Tensor
from shardflow.checkpoint.pieces import Whole
from shardflow.checkpoint.tiling import assemble
from shardflow.conversion import stages
from shardflow.conversion.translation import given_config, translated
from shardflow.options.formats import Reshape
from shardflow.options.jobs import Source
from shardflow.transfer.reading.filling import read_elements
from shardflow.transforms.selection import rename, select
from tests.families.test_hf import loaded
from tests.support import cases

DATA = Path(__file__).parents[1] / "data"
MEGATRON = sorted(path.parent for path in DATA.glob("megatron/*/hf_config.json"))
TITAN = sorted(path.parent for path in (DATA / "torch_native").glob("titan_*/checkpoint.tar.xz"))
MOMENTS = ("exp_avg", "exp_avg_sq")


class Saved:
    """A case's tensors as a reader of its framework would give them, and a way to get any result's values."""

    def __init__(self, case, folder, change=lambda tensors: None):
        self.case, self.folder, self.naming = case, folder, "megatron" if case in MEGATRON else "torchtitan"
        self.config = json.loads((case / "hf_config.json").read_text())
        self.spec = json.loads((case / "case.json").read_text())["options"].get("spec")
        kinds = ("weight" if case in MEGATRON else "fp32", "buffer", *MOMENTS)
        saved = load_file(case / "expected.safetensors")
        self.tensors = {
            key if kind in MOMENTS else name: tensor
            for key, tensor in saved.items()
            for kind, _, name in [key.partition("/")]
            if kind in kinds
        }
        change(self.tensors)
        save_file(self.tensors, folder / "model.safetensors")
        found = stages.discover(Source.of(folder))
        self.root, self.checkpoint = found.root, stages.validate(found).checkpoint
        listed, self.checkpoint.tensors, self.checkpoint.module = self.checkpoint.tensors, {}, {}
        for tensor in listed.values():
            state, _, name = tensor.name.rpartition("/")
            self.checkpoint.add(replace(tensor, name=name, state=state, role=Role.STATE if state else Role.WEIGHT))
        if trained := [t.name for t in self.checkpoint.with_role(Role.STATE) if t.state == "exp_avg"]:
            self.checkpoint.groups = [ParameterGroup(trained, {"lr": 0.1})]
            self.checkpoint.scalars = {name: {"step": 3} for name in trained}

    def translate(self, checkpoint, naming, config=None, settings=None, **options):
        (self.folder / "given.json").write_text(json.dumps(self.config if config is None else config))
        target = Reshape(model_config=str(self.folder / "given.json"), **options)
        return translated(checkpoint, checkpoint, self.root, naming, target, given_config(target, {}), {}, settings)

    def values(self, checkpoint):
        result = {}
        for tensor in checkpoint.tensors.values():
            data, _ = read_elements(checkpoint.sources, tensor, 0, tensor.numel, self.root)
            value = torch.from_numpy(data.copy()).view(getattr(torch, tensor.dtype)).view(tensor.shape)
            result[f"{tensor.state}/{tensor.name}".lstrip("/")] = value[: checkpoint.unpadded_rows.get(tensor.name)]
        return result


def weights_of(tensors):
    return {name: tensor.float() for name, tensor in tensors.items() if "/" not in name}


@pytest.mark.parametrize("case", MEGATRON + TITAN, ids=lambda case: case.name)
def test_the_hub_s_tensors_are_read_from_the_framework_s_and_written_back(case, tmp_path):
    saved = Saved(case, tmp_path)
    selected = rename(select(saved.checkpoint, False, (), ()), (), [])  # Which must keep fused moments.
    hub = saved.translate(selected, "hub")
    cases.assert_same_bits(
        weights_of(saved.values(hub.checkpoint)), weights_of(load_file(case / "hf_expected.safetensors"))
    )
    if saved.checkpoint.groups:
        trained = hub.checkpoint.groups[0].names
        assert set(trained) == {name for name in hub.checkpoint.state_dict() if "e_score" not in name}
        assert set(trained) == hub.checkpoint.scalars.keys()

    spec = {"layer_spec": "local" if saved.spec == "local" else "te"}
    back = saved.translate(hub.checkpoint, saved.naming, settings=spec).checkpoint
    values = saved.values(back)
    values |= {alias: values[name] for alias, name in back.aliases.items()}
    for name in [name for name in values if "expert_bias" in name and name not in saved.tensors]:
        assert not values.pop(name).any()
    cases.assert_same_bits(values, saved.tensors)
    assert [set(group.names) for group in back.groups] == [set(group.names) for group in saved.checkpoint.groups]


@pytest.mark.parametrize("name", ["titan_llama3_dp2_tp2", "titan_gpt_oss_dp2_ep2"])
def test_fused_moments_are_cut_like_the_fused_weight(name, tmp_path):
    case = DATA / "torch_native" / name
    known = load_file(case / "expected.safetensors")

    def moments_are_weights(tensors):
        for state, _, owner in (key.partition("/") for key in list(tensors) if "/" in key):
            tensors[f"{state}/{owner}"] = known.get(f"fused/{owner}", known.get(f"fp32/{owner}")).clone()

    saved = Saved(case, tmp_path, moments_are_weights)
    hub = saved.translate(saved.checkpoint, "hub").checkpoint
    wanted = load_file(case / "hf_expected.safetensors")
    wanted |= {f"{state}/{key}": tensor for state in MOMENTS for key, tensor in wanted.items()}
    cases.assert_same_bits(saved.values(hub), wanted)
    assert len(hub.with_role(Role.MASTER)) == len(hub.state_dict())


@pytest.mark.parametrize("case", TITAN, ids=lambda case: case.name)
def test_transformers_gives_the_framework_s_logits(case, tmp_path):
    weights = weights_of(Saved(case, tmp_path).tensors)
    save_file(weights, tmp_path / "model.safetensors")
    shardflow.export(tmp_path / "model.safetensors", tmp_path / "out", hf="auto", model_config=case / "hf_config.json")
    wanted = load_file(case / "logits.safetensors")
    with torch.no_grad():
        logits = loaded(tmp_path / "out")(wanted["input_ids"]).logits
    torch.testing.assert_close(logits, wanted["logits"][..., : logits.shape[-1]], atol=1e-3, rtol=0)


@pytest.mark.parametrize("case", MEGATRON, ids=lambda case: case.name)
def test_the_written_settings_alone_give_the_family_and_its_config_back(case, tmp_path):
    saved = Saved(case, tmp_path)
    hub = saved.translate(saved.checkpoint, "hub")
    written = saved.translate(hub.checkpoint, "megatron", tp=2)
    assert written.checkpoint.state_dict()["embedding.word_embeddings.weight"].shape[0] == 256
    written.checkpoint.architecture = {key: value for key, value in written.args.items() if key != "hf_config"}
    again = saved.translate(written.checkpoint, "hub", config={})
    assert again.config == {key: value for key, value in hub.config.items() if key in again.config}
    assert hub.config.keys() - again.config.keys() <= {"head_dim"}


@pytest.mark.parametrize(
    ("args", "outcome"), [({}, "fit llama. mistral fits too"), ({"window_size": (7, 0)}, "fit mistral.")]
)
def test_a_window_tells_mistral_from_llama(args, outcome, tmp_path):
    saved = Saved(DATA / "megatron" / "llama_tied_tp2_pp2", tmp_path)
    saved.checkpoint.architecture = saved.translate(saved.checkpoint, "megatron").args | args | {"hf_config": None}
    result = saved.translate(saved.checkpoint, "hub", config={})
    assert outcome in result.notes[0]
    assert result.config.get("sliding_window") == (8 if args else None)


def test_a_trained_expert_bias_is_dropped_only_knowingly(tmp_path):
    name, case = "layers.1.moe.expert_bias_E", DATA / "torch_native" / "titan_gpt_oss_dp2_ep2"
    saved = Saved(case, tmp_path, lambda tensors: tensors.update({name: torch.zeros(4)}))
    assert "all zeros" in saved.translate(saved.checkpoint, "hub").notes[-1]
    saved = Saved(case, tmp_path, lambda tensors: tensors.update({name: torch.tensor([0, 0, 0, 1e-3])}))
    with pytest.raises(shardflow.CheckpointError, match=r"(?s)expert_bias_E.*--drop-expert-bias"):
        saved.translate(saved.checkpoint, "hub")
    assert name in saved.translate(saved.checkpoint, "hub", drop_expert_bias=True).warnings[0]
    assert name in saved.checkpoint.account.dropped


def test_a_head_that_differs_in_one_value_is_not_tied(tmp_path):
    def change(tensors):
        tensors["lm_head.weight"][-1, -1] += 1

    saved = Saved(DATA / "torch_native" / "titan_qwen3_tied_dp3", tmp_path, change)
    assert saved.translate(saved.checkpoint, "hub").config["tie_word_embeddings"] is False


def test_a_family_that_the_framework_lacks_is_refused(tmp_path):
    saved = Saved(DATA / "megatron" / "mixtral_ep2_weights", tmp_path)
    with pytest.raises(shardflow.CheckpointError, match="mixtral model cannot be written for torchtitan, which has"):
        saved.translate(saved.checkpoint, "torchtitan")


@pytest.mark.parametrize(("layers", "experts"), [(4, 32), pytest.param(61, 256, marks=pytest.mark.slow)])
def test_an_expert_s_description_does_not_grow_with_the_model(layers, experts, tmp_path):
    saved = Saved(DATA / "megatron" / "mixtral_ep2_weights", tmp_path)
    big = Checkpoint(format="dcp", url="big", sources=Sources(), native=None)
    for name, small in saved.checkpoint.state_dict().items():
        shape = (layers, *small.shape[1:]) if ".layers." in name else small.shape
        shape = (layers, experts, *shape[2:]) if "experts" in name or "router" in name else shape
        tensor = Tensor(name, Role.WEIGHT, "float32", shape, Whole(0, 0))
        if "experts" in name:  # Megatron saves a chunk for each expert of each layer.
            chunk = replace(tensor, shape=(1, 1, *shape[2:]))
            corners = [(i, e, 0, 0) for i in range(layers) for e in range(experts)]
            size = math.prod(chunk.shape) * 4
            tensor = assemble(shape, [(at, replace(chunk, pieces=Whole(0, n * size))) for n, at in enumerate(corners)])
        big.add(tensor)
    config = saved.config | {"num_hidden_layers": layers, "num_local_experts": experts}
    hub = saved.translate(big, "hub", config).checkpoint.state_dict()
    last = hub[f"model.layers.{layers - 1}.block_sparse_moe.experts.{experts - 1}.w2.weight"]
    assert last.pieces == Whole(0, (layers * experts - 1) * last.nbytes)
    assert max(len(msgspec.msgpack.encode(t.pieces)) for name, t in hub.items() if "experts" in name) < 100
