"""Plans that read from more than one root. A LoRA merge makes them, with the base as the second source."""

import json
import pickle
from dataclasses import replace

import pytest
import torch
from safetensors.torch import save_file

import shardflow
from shardflow.conversion import stages
from shardflow.conversion.request import conversion_job
from shardflow.options.checkpoints import ExportOptions
from shardflow.options.jobs import Source
from shardflow.transfer.running.run import Run
from tests.support import kills
from tests.support.buckets import upload
from tests.support.cases import assert_same_bits, expected, files_in, load_folder, root_of
from tests.support.hub import save_model

SMALL = {"merge_lora": True, "memory": "256KiB", "workers": 1}


def whole_numbers(*shape):
    return torch.randint(-4, 5, shape, generator=torch.Generator().manual_seed(sum(shape))).float()


def save_adapter(folder, name, shape):
    """Return the update, which is exact in float32."""
    up, down = whole_numbers(shape[0], 2), whole_numbers(2, shape[1])
    folder.mkdir()
    tensors = {f"base_model.model.{name}.lora_A.weight": down, f"base_model.model.{name}.lora_B.weight": up}
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 2, "lora_alpha": 2}))
    return up @ down


@pytest.fixture
def job(tmp_path):
    tensors = {"a.weight": whole_numbers(500, 400), "b.weight": whole_numbers(100, 300)}
    wanted = tensors | {"a.weight": tensors["a.weight"] + save_adapter(tmp_path / "adapter", "a", (500, 400))}
    return tmp_path / "adapter", save_model(tmp_path / "base", tensors, {"model_type": "any"}), wanted


def test_a_changed_second_source_is_not_unchanged(job, tmp_path):
    (adapter, base, wanted), out = job, tmp_path / "out"
    planned = shardflow.export(adapter, out, base=base, merge_lora=True, dry_run=True)
    reads = {file.path: set(file.reads) for file in planned.files}
    assert reads["model.safetensors"] == {"adapter_model.safetensors", str(base / "model.safetensors")}
    assert planned.read_bytes >= sum(tensor.nbytes for tensor in wanted.values())
    assert [shardflow.export(adapter, out, base=base, **SMALL).status for _ in range(2)] == ["written", "unchanged"]
    assert_same_bits(load_folder(out), wanted)
    (other,) = json.loads((out / "shardflow-manifest.json").read_text())["other_sources"]
    assert (other["url"], {file["path"] for file in other["files"]}) == (str(base), set(files_in(base)))

    save_file(wanted, base / "model.safetensors")
    with pytest.raises(shardflow.DestinationError, match="has changed since"):
        shardflow.export(adapter, out, base=base, **SMALL)


@pytest.mark.parametrize("inside", ["", "merged"])
def test_a_destination_in_the_second_source_is_refused(inside, job, tmp_path):
    adapter, base, _ = job
    (tmp_path / "link").symlink_to(base)
    before = files_in(base)
    with pytest.raises(shardflow.DestinationError, match="overlaps the source"):
        shardflow.export(adapter, tmp_path / "link" / inside, base=base, overwrite=True, **SMALL)
    assert files_in(base) == before


def test_the_second_source_s_checksums_are_checked(job, tmp_path):
    adapter, base, _ = job
    (pickled := tmp_path / "pickled").mkdir()
    torch.save(load_folder(base), pickled / "pytorch_model.bin")
    data = bytearray((pickled / "pytorch_model.bin").read_bytes())
    data[len(data) // 2 & ~3] ^= 1
    (pickled / "pytorch_model.bin").write_bytes(data)
    with pytest.raises(shardflow.CheckpointError, match=f"{pickled}/pytorch_model.bin .* does not match the CRC32"):
        shardflow.export(adapter, tmp_path / "out", base=pickled, **SMALL)


def test_a_second_source_that_is_cut_into_ranks(tmp_path):
    case = "hf_trainer_z3_bf16_dp2"
    wanted = expected(case, "fp32")
    name = next(name for name in wanted if "q_proj" in name)
    wanted[name] = wanted[name] + save_adapter(tmp_path / "adapter", name.removesuffix(".weight"), wanted[name].shape)
    result = shardflow.export(tmp_path / "adapter", tmp_path / "out", base=root_of(case), merge_lora=True)
    found = load_folder(tmp_path / "out")
    assert_same_bits({name: found[name] for name in wanted}, wanted)
    assert any(one.keys.startswith(str(root_of(case))) and "exp_avg" in one.keys for one in result.account)
    assert shardflow.verify(tmp_path / "adapter", tmp_path / "out").equal


def test_a_killed_run_resumes_with_another_budget(job, tmp_path):
    adapter, base, wanted = job
    process = kills.start("export", adapter, tmp_path / "out", SMALL | {"base": base}, 5, ["put_part"])
    assert kills.outcome_of(process) == "killed"
    assert shardflow.export(adapter, tmp_path / "out", base=base, merge_lora=True).units_resumed
    assert_same_bits(load_folder(tmp_path / "out"), wanted)


@pytest.mark.parametrize("replaced", [False, True])
def test_another_process_reads_the_pinned_files_of_both_stores(replaced, job, s3, s3_endpoint, tmp_path, monkeypatch):
    from shardflow.tasks.merge import merge

    adapter, base, wanted = job
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    given = {"base": upload(s3, base, "base"), "source_options": {"endpoint_url": s3_endpoint}, **SMALL}
    work = conversion_job(ExportOptions(adapter, tmp_path / "out", **given))

    def carry_out():
        with Run(stages.partition(work, stages.validate(stages.discover(work.source)))) as run:
            if replaced:
                s3.pipe_file(f"{s3.bucket}/base/model.safetensors", files_in(base)["model.safetensors"][::-1])
            ticket = replace(pickle.loads(pickle.dumps(run.ticket)), issuer=("elsewhere", 1))
            merge.fn(ticket, run.pending[0], run.excerpts(run.pending))
            stages.write(run)

    if replaced:
        with pytest.raises(shardflow.CheckpointError, match=r"base/model.safetensors was replaced"):
            carry_out()
    else:
        carry_out()
        assert_same_bits(load_folder(tmp_path / "out"), wanted)
        assert shardflow.verify(adapter, tmp_path / "out", source_options=given["source_options"]).equal


@pytest.mark.slow
def test_dask_workers_read_both_stores(job, s3, s3_endpoint, server, tmp_path):
    from tests.support.orchestration import dask_cluster

    adapter, base, wanted = job
    config = {"flow": "export", "source": str(adapter), "destination": str(tmp_path / "out"), **SMALL}
    config |= {"base": upload(s3, base, "base"), "source_options": {"endpoint_url": s3_endpoint}}
    (tmp_path / "dask").mkdir()
    with dask_cluster(tmp_path / "dask", workers=1) as (address, *_):
        assert shardflow.run(config, dask_scheduler=address).units > 1
    assert_same_bits(load_folder(tmp_path / "out"), wanted)


def test_storage_options_go_to_one_kind_of_store():
    urls, options = ["hf://a/b", "gs://c", "s3a://d", "/e"], {"token": "secret"}
    for first, wanted in (("s3://x", "s3a://d"), ("/x", "gs://c"), ("hf://x/y", "hf://a/b")):
        assert [one.url for one in Source.of(first, source_options=options).others(urls) if one.options] == [wanted]
