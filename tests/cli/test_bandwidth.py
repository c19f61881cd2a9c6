"""`--dry-run --bandwidth` estimates the time, for every verb that has a dry run."""

import json
import shutil

import pytest

import shardflow
from shardflow.cli.main import make_app
from shardflow.options.checks import rate
from shardflow.text import format_duration
from tests.support.cases import root_of
from tests.support.clusters import CASES
from tests.support.traces import GLOO

SOURCE, CASE = root_of("z2_bf16_dp3"), CASES / "tp4-dp2-2x4"


@pytest.fixture
def printed(capsys):
    def run(*arguments):
        make_app(arguments[:1])(list(map(str, arguments)), standalone_mode=False)
        return capsys.readouterr().out

    return run


def size_of(folder):
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file() and "manifest" not in file.name)


@pytest.mark.parametrize(
    ("spellings", "wanted"),
    [
        (["10Gbit/s", "10 Gbps", "10gbps", "10Gb/s", "10 gbit", "1.25GB/s", "1.25 GBps", "1.25GB"], 1_250_000_000),
        (["500MiB/s", " 500 MiB / sec ", "4000Mibit/s", 524_288_000, "524288000"], 500 << 20),
    ],
)
def test_a_bandwidth_is_read_in_bits_or_in_bytes(spellings, wanted):
    assert {rate(one) for one in spellings} == {wanted}


@pytest.mark.parametrize("value", ["10G", "10gb/s", "10GBPS", "0", "1bit/s", "-1GB/s", "fast", "1GB/h", "", True])
def test_a_bandwidth_that_is_unclear_is_refused(value):
    with pytest.raises(shardflow.UsageError, match="--bandwidth must be a rate in bits or in bytes"):
        shardflow.export(SOURCE, "never", dry_run=True, bandwidth=value)


def test_it_cannot_be_mistaken_for_a_limit(tmp_path):
    with pytest.raises(shardflow.UsageError, match="--bandwidth does not limit a run"):
        shardflow.migrate(SOURCE, tmp_path / "out", bandwidth="1GB/s")
    assert not (tmp_path / "out").exists()


def test_durations_are_written_for_people():
    assert list(map(format_duration, (0.2, 59, 200, 7200, 200_000))) == ["0 s", "59 s", "3 min", "2 h", "2 days"]


@pytest.mark.parametrize(
    ("arguments", "moved"),
    [
        (["export", SOURCE, "--dtype", "bf16"], lambda plan, out: plan["read_bytes"]),
        (["reshape", SOURCE, "--dp", "2"], lambda plan, out: size_of(out)),
        (["migrate", SOURCE], lambda plan, out: size_of(out / "global_step3")),
        (["profile", GLOO, "--workers", "1"], lambda plan, out: size_of(GLOO)),
        (["place", CASE / "cluster.json", "--ops", CASE / "ops.json"], lambda plan, out: size_of(out)),
        (
            ["relaunch", SOURCE, "--cluster", CASE / "cluster.json", "--dp", "2"],
            lambda plan, out: plan["checkpoint"]["size"],
        ),
        (["trainer", "settings.yaml"], lambda plan, out: size_of(out)),
    ],
    ids=lambda value: value[0] if isinstance(value, list) else "",
)
def test_the_time_is_that_of_the_larger_direction(arguments, moved, printed, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "settings.yaml").write_text("trainer: MultiTrainer\nworker: Hogwild\nthread_num: 2\n")
    command = [*arguments[:2], "out", *arguments[2:]]
    plan = json.loads(printed(*command, "--dry-run", "--bandwidth", "80bit/s", "--json"))
    text = printed(*command, "--dry-run", "--bandwidth", "10B/s")
    assert not (tmp_path / "out").exists()
    assert json.loads(printed(*command, "--json"))["estimated_seconds"] is None
    assert (plan["bandwidth"], plan["estimated_seconds"]) == (10, moved(plan, tmp_path / "out") / 10)
    assert (
        text.count(f"At 10 B/s in each direction, that takes about {format_duration(plan['estimated_seconds'])}.") == 1
    )


def test_a_sweep_adds_up_the_steps_of_its_checkpoints(server, printed, tmp_path):
    for step in (1, 2):
        shutil.copytree(SOURCE / "global_step3", tmp_path / "root" / f"global_step{step}")
    config = {"flow": "post_training", "source": f"{tmp_path}/root", "destination": f"{tmp_path}/out"}
    (tmp_path / "config.json").write_text(json.dumps(config | {"export": True, "migrate": True}))
    one, asked = tmp_path / "root" / "global_step1", {"dry_run": True, "bandwidth": 1000, "prefect": False}
    each = sum(verb(one, tmp_path / "out", **asked).estimated_seconds for verb in (shardflow.export, shardflow.migrate))
    plan = json.loads(printed("sweep", tmp_path / "config.json", "--dry-run", "--bandwidth", "1kB/s", "--json"))
    assert [outcome["estimated_seconds"] for outcome in plan["outcomes"]] == pytest.approx([each, each])
    assert plan["estimated_seconds"] == pytest.approx(2 * each)
    assert not (tmp_path / "out").exists()
