"""The manual's commands run as they are printed, its configs load, and its links lead somewhere.

A guide's commands run in order, and must print what the guide shows. On the other pages each command runs by itself,
except those that start Prefect or Dask, which have tests of their own.
"""

import contextlib
import doctest
import itertools
import json
import os
import re
import shlex
import shutil

import fsspec
import pytest

import shardflow
from shardflow.flows.config.loading import load
from tests.support import lookalikes, servers
from tests.support.cases import DATA, root_of
from tests.support.clusters import CASES
from tests.support.manual import GUIDES, PAGES, blocks, printed_by
from tests.support.orchestration import running, wait_for_output
from tests.support.traces import GLOO

LLAMA = DATA / "llama_z3_bf16_dp2_hf" / "checkpoint" / "checkpoint-3"
PIPELINE = root_of("pipe_z1_fp32_pp2_tp2_dp1")
BUCKETS = ("runs", "models", "training")
#: What the reader of a guide has.
GUIDES_FILES = {
    "s3://runs/llama": DATA / "hf_trainer_z3_bf16_dp2/checkpoint",
    "s3://runs/lora": DATA / "hf_trainer_z3_bf16_dp2_lora/checkpoint",
    "s3://runs/qwen": DATA.parent / "megatron/qwen3_moe_ep2_dp2/checkpoint",
    "s3://runs/rl": DATA.parent / "torch_native/verl_fsdp2_qwen2_tied_ddp2_fsdp2/checkpoint",
    "qwen3-fp8": DATA.parent / "torch_native/qwen3_moe_fp8_block/checkpoint",
    "traces": DATA.parent / "planted_traces/slow-loader",
    "traces-after": DATA.parent / "planted_traces/healthy",
}


def commands():
    lines = (line for text in blocks(PAGES, "sh", "bash") for line in text.replace("\\\n", "").splitlines())
    words = (shlex.split(line, comments=True) for line in lines if line.startswith("shardflow "))
    return list(dict.fromkeys(shlex.join(one) for one in words if one[1] not in ("run", "sweep", "serve")))


def source_for(command, folder):
    """What a reader who types this command would have."""
    verb, source = command.split()[1:3]
    if verb == "profile":
        return GLOO
    if source in ("megatron/", "checkpoint-3/"):
        return DATA.parent / "megatron" / "qwen3_moe_ep2_dp2" / "checkpoint" if source == "megatron/" else LLAMA
    if "--hf" in command or "rotary" in command:
        model = lookalikes.megatron_llama() if "--hf llama" in command else lookalikes.neox()
        return model.save(folder)
    if source == "UNIVERSAL":
        shardflow.reshape(root_of("megatron_z1_fp32_tp2_dp2"), folder, format="universal")
        return folder
    if source == "model.safetensors":
        shardflow.export(LLAMA, folder)
        return folder / source
    if source == "fsdp/" or "--format deepspeed" in command:
        return root_of("fsdp2_dcp_fp32_dp3")
    cases = {
        "--pp|--stage-starts": PIPELINE,
        "--ep": root_of("moe_z1_bf16_ep2_dp4"),
        "--working-weights|--zero-stage|--ds-config": root_of("z2_bf16_dp3"),
    }
    return next((case for flags, case in cases.items() if re.search(flags, command)), LLAMA)


def put(source, address):
    if "://" in address:
        fsspec.filesystem("s3", skip_instance_cache=True).put(f"{source}/", address, recursive=True)
    elif not os.path.exists(address):
        (shutil.copytree if source.is_dir() else shutil.copy)(source, address)


@pytest.fixture(scope="module")
def gcs(tmp_path_factory):
    with servers.gcs_emulator(tmp_path_factory.mktemp("gcs")) as endpoint:
        yield {"token": "anon", "endpoint_url": endpoint, "project": "tests"}


@pytest.fixture
def desk(s3, gcs, tmp_path, monkeypatch):
    """Empty buckets, profiles and keys, and a folder with the small files that the commands name."""
    google = fsspec.filesystem("gs", skip_instance_cache=True, use_listings_cache=False, **gcs)
    for store, bucket in [(google, "runs"), *((s3, bucket) for bucket in BUCKETS)]:
        if not store.exists(bucket):
            store.mkdir(bucket)
        for key in store.find(bucket):
            store.rm_file(key)
    key, secret = os.environ["AWS_ACCESS_KEY_ID"], os.environ["AWS_SECRET_ACCESS_KEY"]
    keys = f"aws_access_key_id = {key}\naws_secret_access_key = {secret}\n"
    vocabulary = {f"token{number}": number for number in range(lookalikes.VOCAB)}
    config = json.dumps({"zero_optimization": {"stage": 2}})
    files = {
        "credentials": f"[training]\n{keys}[old-cloud]\n{keys}",
        "cluster.yaml": next(text for text in blocks(PAGES, "yaml") if "gpus_per_host" in text),
        "20B_tokenizer.json": json.dumps({"model": {"vocab": vocabulary}}),
        **dict.fromkeys(("ds.json", "new_job.json"), config),
        **{name: (CASES / "tp4-dp2-2x4" / name).read_text() for name in ("cluster.json", "ops.json")},
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    variables = {"MODELS_KEY": key, "MODELS_SECRET": secret}
    for name, value in (variables | {"AWS_SHARED_CREDENTIALS_FILE": str(tmp_path / "credentials")}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setitem(fsspec.config.conf, "gcs", gcs)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize("command", commands())
def test_a_command_runs_as_it_is_printed(command, desk, s3_endpoint):
    _, verb, source, *rest = shlex.split(command.replace("https://storage.example.com", s3_endpoint))
    given = dict(itertools.pairwise(rest))
    if (verb, rest) == ("verify", []):
        shardflow.export(LLAMA, source)
    elif verb != "place":
        put(source_for(command, desk / "made"), source)
    if verb in ("verify", "diff") and rest:
        shardflow.export(source, rest[0])
    if "--baseline" in given:
        shardflow.profile(GLOO, given["--baseline"])
    for flag, content in (("--checkpoint", LLAMA), ("--traces", GLOO)):
        if flag in given:
            put(content, given[flag])

    assert printed_by([verb, source, *rest])


def comparable(text, folder):
    """Without what differs from run to run: the working folder, ports, the command's own time and progress."""
    text = re.sub(r"(?m)^\w+: .* left\n", "", text.replace(f"{folder}/", ""))
    return re.sub(r"\bin [\d.]+ s\b|(?<=127\.0\.0\.1:)\d+", "#", text)


@pytest.mark.parametrize("guide", GUIDES, ids=lambda page: page.stem)
def test_a_guides_commands_print_what_it_shows(guide, desk, request):
    """`...` stands for any output, and lines may be wrapped anywhere."""
    steps = re.findall(r"(?m)^\$ (.*)\n((?:(?!\$ ).*\n)*)", "".join(blocks([guide], "console")))
    assert steps
    for address, content in GUIDES_FILES.items():
        if any(address in command for command, _ in steps):
            put(content, address)
    for text in blocks([guide], "yaml"):
        (desk / re.match(r"# (\S+)", text)[1]).write_text(text)

    with contextlib.ExitStack() as served:
        for command, shown in steps:
            program, *arguments = shlex.split(command)
            assert program == "shardflow"
            if arguments[0] in ("sweep", "serve"):
                request.getfixturevalue("server")
            if arguments[0] == "serve":
                log = desk / "serve.log"
                wait_for_output(served.enter_context(running(log, program, *arguments)), log, "Serving")
                printed = log.read_text()
            else:
                printed = printed_by(arguments)
            flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
            same = doctest.OutputChecker().check_output(comparable(shown, desk), comparable(printed, desk), flags)
            assert same, f"$ {command}\n{printed}"


def test_the_configs_load(monkeypatch, tmp_path):
    monkeypatch.setenv("RUN", "gpt")
    configs = [text for text in blocks(PAGES, "yaml") if re.search("(?m)^flow:", text)]
    assert len(configs) >= 4
    for text in configs:
        (tmp_path / "config.yaml").write_text(text)
        assert load(tmp_path / "config.yaml", sweeping=None).flow == re.search(r"(?m)^flow: (\w+)", text)[1]


def anchors(page):
    prose = re.sub(r"(?ms)^```.*?^```", "", page.read_text())
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in re.findall("(?m)^#+ (.*)", prose)}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"
