"""`average` gives the mean that torch computes in float64, from any mix of checkpoints."""

import json
import shutil
from fractions import Fraction

import pytest
import torch
from safetensors.torch import load_file, save_file

import shardflow
from shardflow import CheckpointError, DestinationError, UsageError
from tests.support import cases, dcp, kills, megatron
from tests.support.buckets import download, upload
from tests.support.cases import assert_same_bits, files_in, load_folder, root_of
from tests.support.hub import TORCH_NATIVE, config_in
from tests.support.orchestration import dask_cluster

CASE = "z3_bf16_dp3_frozen_buffers"
INF, NAN = torch.inf, torch.nan


def saved(folder, tensors, **config):
    folder.mkdir(parents=True)
    save_file({name: tensor.contiguous().clone() for name, tensor in tensors.items()}, folder / "model.safetensors")
    if config:
        (folder / "config.json").write_text(json.dumps(config))
    return folder


def moved(tensors, seed=0):
    noise = torch.Generator().manual_seed(seed)
    return {
        name: (t + torch.randn(t.shape, generator=noise) / 50).to(t.dtype) if t.is_floating_point() else t + 1
        for name, t in tensors.items()
    }


def mean(models, weights=None, dtype=None):
    weights = weights or [1] * len(models)

    def of(tensors):
        total = sum(weight * tensor.double() for weight, tensor in zip(weights, tensors, strict=True))
        return (total / sum(weights)).to(dtype or tensors[0].dtype) if tensors[0].is_floating_point() else tensors[-1]

    return {name: of([model[name] for model in models]) for name in models[0]}


def small(seed, dtype=torch.float32):
    shapes = {"matrix": (301, 257), "odd": (7,), "scalar": (), "empty": (0, 3)}
    return moved({name: torch.zeros(shape, dtype=dtype) for name, shape in shapes.items()}, seed)


def test_three_formats_and_topologies_give_torchs_mean(tmp_path):
    first = cases.expected(CASE, "fp32", "frozen", "buffer")
    models = [first, moved(first, 1), moved(moved(first, 2), 3)]
    sources = [root_of(CASE), dcp.save({"model": models[1]}, tmp_path / "dcp"), saved(tmp_path / "hub", models[2])]
    result = shardflow.average(sources, tmp_path / "out", weights=[1, 2, 4])
    wanted = mean(models, [1, 2, 4])
    head = {"lm_head.weight": wanted["embedding.word_embeddings.weight"]}
    assert_same_bits(load_folder(tmp_path / "out"), wanted | head)

    integer = "layers.{0..1}.order"
    assert result.notes[1].endswith(f"not averaged. These are taken from {sources[2]}: layers.0.order, layers.1.order.")
    fates = [(one.keys, one.fate) for one in result.account if one.keys.endswith(integer)]
    assert sorted(fate for _, fate in fates) == ["carried", "dropped", "dropped"]
    assert (f"{sources[2]}:{integer}", "carried") in fates
    for source in sources[1:]:
        assert any(one.keys.startswith(str(source)) and one.reason == "it is averaged" for one in result.account)
    assert shardflow.average(sources, tmp_path / "out", weights="0.1, 0.2, 0.4").status == "unchanged"
    with pytest.raises(DestinationError, match="another --weights"):
        shardflow.average(sources, tmp_path / "out")
    for source in sources:
        assert shardflow.verify(source, tmp_path / "out").tensors == len(wanted | head)


@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize(("weights", "dtype"), [([1, 1, 1], None), ([3, 0, 997], None), ([1, 2, 5], torch.float32)])
def test_it_is_rounded_once_whatever_the_memory_and_workers(stored, weights, dtype, tmp_path):
    models = [small(seed, stored) for seed in range(3)]
    sources = [saved(tmp_path / str(at), model) for at, model in enumerate(models)]
    for out, memory, workers in ((tmp_path / "a", "100KiB", 3), (tmp_path / "b", "1GiB", 1)):
        shardflow.average(sources, out, weights=weights, dtype=dtype, memory=memory, workers=workers)
        assert_same_bits(load_folder(out), mean(models, weights, dtype))


def test_weights_of_any_size_are_normalised(tmp_path):
    models = [small(0), small(1)]
    sources = [saved(tmp_path / str(at), model) for at, model in enumerate(models)]
    shardflow.average(sources, tmp_path / "out", weights=[Fraction(1, 3), 1e-30])
    assert_same_bits(load_folder(tmp_path / "out"), models[0])


def test_types_that_differ_widen_and_keep_dtype_holds(tmp_path):
    models = [small(0, torch.bfloat16), small(1, torch.float16)]
    sources = [saved(tmp_path / str(at), model) for at, model in enumerate(models)]
    shardflow.average(sources, tmp_path / "wide")
    assert_same_bits(load_folder(tmp_path / "wide"), wide := mean(models, dtype=torch.float32))
    shardflow.average(sources, tmp_path / "cast", dtype="bf16", keep_dtype="odd", format="torch")
    assert_same_bits(load_folder(tmp_path / "cast"), mean(models, dtype=torch.bfloat16) | {"odd": wide["odd"]})
    shardflow.verify(tmp_path / "cast", sources[1])


@pytest.mark.parametrize("hf", [None, "llama"])
def test_megatron_and_the_hub_meet_under_the_hubs_names(hf, tmp_path):
    case = megatron.CASES / "llama_tied_tp2_pp2"
    shardflow.export(case / "checkpoint", tmp_path / "plain", hf="auto")
    first = load_folder(tmp_path / "plain")
    other = saved(tmp_path / "hub", second := moved(first), **json.loads((case / "hf_config.json").read_text()))
    shardflow.average([case / "checkpoint", other], tmp_path / "out", hf=hf)
    assert_same_bits(load_folder(tmp_path / "out"), mean([first, second]))
    assert config_in(tmp_path / "out")["vocab_size"] == len(first["model.embed_tokens.weight"])
    shardflow.verify(other, tmp_path / "out")


def test_a_tied_head_need_not_be_stored_in_every_source(tmp_path):
    embedding, head = "model.embed_tokens.weight", "lm_head.weight"
    first, second = ({embedding: small(seed)["matrix"]} for seed in (0, 1))
    whole = saved(tmp_path / "whole", second | {head: second[embedding]})
    shardflow.average([whole, saved(tmp_path / "tied", first, tie_word_embeddings=True)], tmp_path / "out")
    assert_same_bits(load_folder(tmp_path / "out"), dict.fromkeys([embedding, head], mean([first, second])[embedding]))
    assert config_in(tmp_path / "out") == {"tie_word_embeddings": True}
    with pytest.raises(CheckpointError, match=f"{head} is in {whole}, and not in"):
        shardflow.average([whole, saved(tmp_path / "untied", first, tie_word_embeddings=False)], tmp_path / "no")
    shardflow.average([whole, tmp_path / "untied"], tmp_path / "filtered", exclude="lm_head")
    assert_same_bits(load_folder(tmp_path / "filtered"), mean([first, second]))


def test_quantized_sources_need_a_type_and_the_mean_can_be_quantized(tmp_path):
    fp8 = TORCH_NATIVE / "qwen3_moe_fp8_block" / "checkpoint"
    shardflow.export(fp8, tmp_path / "plain", dtype="fp32")
    first = load_folder(tmp_path / "plain")
    sources = [fp8, saved(tmp_path / "other", second := moved(first))]
    with pytest.raises(CheckpointError, match=r"is quantized.*_proj\.weight.*--dtype"):
        shardflow.average(sources, tmp_path / "out")
    shardflow.average(sources, tmp_path / "out", dtype="bf16")
    assert_same_bits(load_folder(tmp_path / "out"), mean([first, second], dtype=torch.bfloat16))
    assert "quantization_config" not in config_in(tmp_path / "out")

    shardflow.average(sources, tmp_path / "again", dtype="bf16", quantize="fp8")
    shardflow.export(saved(tmp_path / "mean", mean([first, second])), tmp_path / "wanted", dtype="bf16", quantize="fp8")
    assert_same_bits(load_folder(tmp_path / "again"), load_folder(tmp_path / "wanted"))
    assert config_in(tmp_path / "again")["quantization_config"]["quant_method"] == "fp8"
    shardflow.verify(fp8, tmp_path / "again")


def test_adapters_are_averaged_unless_their_scaling_differs(tmp_path):
    source, file = root_of("hf_trainer_z3_bf16_dp2_lora"), "adapter_model.safetensors"
    shardflow.export(source, tmp_path / "plain")
    first = load_file(tmp_path / "plain" / file)
    for name, tensors in (("a", first), ("b", moved(first))):
        (tmp_path / name).mkdir()
        save_file(tensors, tmp_path / name / file)
        shutil.copy(tmp_path / "plain" / "adapter_config.json", tmp_path / name)
    result = shardflow.average([tmp_path / "a", tmp_path / "b"], tmp_path / "out")
    assert_same_bits(load_file(tmp_path / "out" / file), mean([first, moved(first)]))
    assert any("one by one" in warning for warning in result.warnings)
    shardflow.verify(tmp_path / "b", tmp_path / "out")
    config = tmp_path / "b" / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"lora_alpha": 999}))
    with pytest.raises(CheckpointError, match="differ in lora_alpha"):
        shardflow.average([tmp_path / "a", tmp_path / "b"], tmp_path / "no")


@pytest.mark.parametrize(
    ("tensors", "options", "message"),
    [
        ({"v": [1.0, 2.0]}, {}, "w is in .*a, and not in .*b"),
        ({"w": [1.0]}, {}, r"w has the shape \[2\] in .*a, and \[1\] in .*b"),
        ({"w": [1, 2]}, {}, "w is float32 in .*a, and int64 in .*b"),
        ({"w": [1.0, NAN]}, {}, "Computing w gives NaN"),
        ({"w": [1.0, INF]}, {}, "Computing w gives NaN, or a value that overflows"),
        ({"w": [1.0, 2e5]}, {"dtype": "fp16"}, "Computing w .*overflows"),
    ],
)
def test_what_has_no_mean_is_refused_by_name(tensors, options, message, tmp_path):
    first = saved(tmp_path / "a", {"w": torch.ones(2)})
    second = saved(tmp_path / "b", {name: torch.tensor(values) for name, values in tensors.items()})
    with pytest.raises(CheckpointError, match=message):
        shardflow.average([first, second], tmp_path / "out", **options)
    assert not files_in(tmp_path / "out")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_values_that_every_source_has_stay_as_they_are(dtype, tmp_path):
    limits = torch.finfo(dtype)
    model = {"mask": torch.tensor([-INF, limits.min, limits.max, -0.0, limits.tiny / 4, 0.1], dtype=dtype)}
    shardflow.average([saved(tmp_path / name, model) for name in "abc"], tmp_path / "out", weights="1,2,4")
    assert_same_bits(load_folder(tmp_path / "out"), model)


@pytest.mark.parametrize(
    ("sources", "options", "message"),
    [
        *(
            ("ab", {"weights": bad}, "--weights takes numbers")
            for bad in ("1,-1", "1,nan", [1, INF], "a,b", "1,,2", "")
        ),
        ("ab", {"weights": "0,0"}, "above zero"),
        ("ab", {"weights": "1,2,3"}, "3 numbers for 2 sources"),
        ("a", {}, "two or more sources"),
        ("ab", {"last": 2}, "one folder"),
        ("a", {"last": 0}, "--last must be"),
        ("ab", {"with_optimizer": True}, "leave --with-optimizer out"),
    ],
)
def test_bad_options_are_refused(sources, options, message):
    with pytest.raises(UsageError, match=message):
        shardflow.average(list(sources), "out", **options)


def test_a_forgotten_destination_damages_nothing(tmp_path):
    first, second, third = (saved(tmp_path / name, small(seed)) for seed, name in enumerate("abc"))
    shardflow.export(third, tmp_path / "export")
    cases.copy_of("z1_bf16_dp2", tmp_path)
    before = files_in(tmp_path, manifest=True)
    for last in (third, third / "model.safetensors", tmp_path / "export", tmp_path / "source", second):
        with pytest.raises(DestinationError, match="never replaced"):
            shardflow.average([first, second], last, overwrite=True)
    with pytest.raises(DestinationError, match="overlaps"):
        shardflow.average([first, second], second / "mean")
    assert files_in(tmp_path, manifest=True) == before
    shardflow.average([first, second], tmp_path / "out")
    shardflow.average([first, third], tmp_path / "out", overwrite=True)
    assert_same_bits(load_folder(tmp_path / "out"), mean([small(0), small(2)]))


def test_last_takes_the_newest_whole_checkpoints_and_not_its_own_result(tmp_path, cli):
    for step in (1000, 200, 90, 1100):
        saved(tmp_path / f"checkpoint-{step}", small(step))
    with open(tmp_path / "checkpoint-1100" / "model.safetensors", "r+b") as file:
        file.truncate(1000)
    done = cli("average", tmp_path, tmp_path / "mean", "--last", 2, "--weights", "1,3", "--json")
    assert (json.loads(done.stdout)["status"], "checkpoint-1100" in done.stderr) == ("written", True)
    assert_same_bits(load_folder(tmp_path / "mean"), mean([small(200), small(1000)], [1, 3]))
    assert shardflow.average(tmp_path, tmp_path / "mean", last=2, weights=[1, 3]).status == "unchanged"
    shardflow.verify(tmp_path, tmp_path / "mean")
    with pytest.raises(CheckpointError, match="3 whole checkpoints"):
        shardflow.average(tmp_path, tmp_path / "more", last=4)


def test_last_reads_the_tags_of_one_deepspeed_root(tmp_path):
    run = cases.DATA / "hf_trainer_z3_bf16_dp2" / "checkpoint"
    for step in (2, 4):
        shutil.copytree(run / f"checkpoint-{step}" / f"global_step{step}", tmp_path / "tags" / f"global_step{step}")
        shardflow.export(run / f"checkpoint-{step}", tmp_path / str(step))
    shutil.copy(run / "checkpoint-2" / "config.json", tmp_path / "tags")
    for root, out in ((run, tmp_path / "a"), (tmp_path / "tags", tmp_path / "b")):
        shardflow.average(root, out, last=2, weights="1,3")
        assert_same_bits(load_folder(out), mean([load_folder(tmp_path / step) for step in "24"], [1, 3]))
        shardflow.verify(root, out)


def test_verify_notices_a_change_in_any_source_and_diff_shows_the_move(tmp_path):
    first, second = (saved(tmp_path / name, small(seed)) for seed, name in enumerate("ab"))
    shardflow.average([first, second], tmp_path / "out")
    whole, half = (shardflow.diff(first, other).total.change_norm for other in (second, tmp_path / "out"))
    assert half == pytest.approx(whole / 2)
    save_file(small(1) | {"odd": torch.ones(7)}, second / "model.safetensors")
    with pytest.raises(CheckpointError) as refused:
        shardflow.verify(first, tmp_path / "out")
    assert [one.name for one in refused.value.report.differences] == ["odd"]


def test_a_disk_and_a_bucket_are_averaged_into_a_bucket(s3, tmp_path):
    first, second = (saved(tmp_path / name, small(seed)) for seed, name in enumerate("ab"))
    shardflow.average([first, second], tmp_path / "wanted")
    sources, out = [first, upload(s3, second, "b")], f"s3://{s3.bucket}/out"
    assert [shardflow.average(sources, out).status for _ in range(2)] == ["written", "unchanged"]
    assert download(s3, "out") == files_in(tmp_path / "wanted")
    shardflow.verify(first, out)


@pytest.mark.slow
@pytest.mark.parametrize(("method", "number"), [("put_part", 12), ("complete", 1)])
def test_a_killed_average_resumes(method, number, tmp_path, monkeypatch):
    sources, out = [saved(tmp_path / name, small(seed)) for seed, name in enumerate("ab")], tmp_path / "out"
    options = {"memory": "32KiB", "workers": 1}
    assert kills.outcome_of(kills.start("average", sources, out, options, number, [method])) == "killed"
    assert shardflow.average(sources, out).units_resumed
    assert_same_bits(load_folder(out), mean([small(0), small(1)]))


@pytest.mark.slow
def test_a_config_runs_on_dask(server, tmp_path):
    sources = [saved(tmp_path / name, small(seed)) for seed, name in enumerate("ab")]
    config = {"flow": "average", "sources": sources, "destination": tmp_path / "out", "weights": [0.25, 0.75]}
    with dask_cluster(tmp_path, 1) as (address, _, _):
        assert shardflow.run(config | {"memory": "256KiB"}, dask_scheduler=address).flow_run.startswith("average")
    assert_same_bits(load_folder(tmp_path / "out"), mean([small(0), small(1)], [1, 3]))


@pytest.mark.slow
def test_the_function_runs_as_a_flow_and_the_flow_can_be_called(server, tmp_path):
    from shardflow.flows.average import average

    sources = [saved(tmp_path / "run" / f"step-{seed}", small(seed)) for seed in (0, 1)]
    assert shardflow.average(sources, tmp_path / "out", weights="1,1").flow_run == "average run/step-1"
    assert average(tmp_path / "run", tmp_path / "out", last=2).status == "unchanged"
    assert_same_bits(load_folder(tmp_path / "out"), mean([small(0), small(1)]))


def test_a_served_config_is_started_by_a_save_under_its_root_and_by_no_other(tmp_path):
    from shardflow.flows.config.loading import load
    from shardflow.flows.deployment import requested

    config = load({"flow": "average", "sources": tmp_path / "run", "destination": "out", "last": 3, "trigger": True})
    wanted = {"sources": (str(tmp_path / "run"),), "destination": "out", "last": 3}
    assert requested(config, str(tmp_path / "run" / "step-9"), None) == ("average", wanted)
    with pytest.raises(UsageError, match="is not under"):
        requested(config, str(tmp_path / "other" / "step-9"), None)
