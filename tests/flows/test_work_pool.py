"""The repository's prefect.yaml, deployed as its header says: a process worker, PostgreSQL, and MinIO."""

import os
import shutil
import subprocess
import sys

import pytest
from safetensors.torch import load

import shardflow
from tests.support import servers
from tests.support.buckets import download, upload
from tests.support.cases import assert_same_bits, expected, root_of
from tests.support.orchestration import FINAL, configured, eventually, postgres, running
from tests.support.paths import ROOT

pytestmark = pytest.mark.slow
CASE = root_of("z2_bf16_dp3")


@pytest.fixture
def api(tmp_path_factory, monkeypatch):
    home = tmp_path_factory.mktemp("server")
    with postgres() as database, servers.prefect_server(home, database) as url, configured(url) as api:
        monkeypatch.setenv("PREFECT_API_URL", url)
        yield api
    assert not (home / "prefect.db").exists()


def test_a_worker_converts_a_saved_checkpoint_once(api, s3, tmp_path):
    project, elsewhere = tmp_path / "project", tmp_path / "elsewhere"
    shutil.copytree(ROOT / "configs", project / "configs")
    shutil.copy(ROOT / "prefect.yaml", project)
    elsewhere.mkdir()
    roots = {"SOURCE": f"s3://{s3.bucket}/training", "DESTINATION": f"s3://{s3.bucket}/models"}
    for command in ("work-pool create shardflow --type process", "--no-prompt deploy --all"):
        environment = os.environ | roots | {"PWD": str(project)}
        subprocess.run([sys.executable, "-m", "prefect", *command.split()], env=environment, cwd=project, check=True)
    (schedule,) = api.get("/deployments/name/shardflow/nightly")["schedules"]
    assert (schedule["schedule"]["cron"], schedule["schedule"]["timezone"]) == ("0 2 * * *", "Europe/Berlin")

    # The worker has neither the roots in its environment nor the configs in its folder.
    worker, polling = ["prefect", "worker", "start", "--pool", "shardflow"], {"PREFECT_WORKER_QUERY_SECONDS": "2"}
    with running(tmp_path / "worker.log", *worker, env=polling, cwd=elsewhere):
        assert shardflow.notify(upload(s3, CASE / "global_step3", "other-team/global_step3"))
        assert shardflow.notify(upload(s3, CASE / "global_step3", "training/gpt/global_step3"))
        (saved,) = eventually(lambda: api.runs_of("on_save", *FINAL))
        asked = api.start("on_save", source="gpt/global_step3"), api.start("nightly", config="configs/export.yaml")
        again, refused = map(api.finished, asked)

    assert (saved["state_type"], saved["name"]) == ("COMPLETED", "on_save gpt/global_step3"), api.log_of(saved)
    assert saved["work_pool_name"] == "shardflow"
    written = download(s3, "models")
    assert list(written) == ["gpt/global_step3/model.safetensors"]
    trained = {name: tensor.bfloat16() for name, tensor in expected("z2_bf16_dp3", "fp32").items()}
    trained["lm_head.weight"] = trained["embedding.word_embeddings.weight"]  # They are tied.
    assert_same_bits(load(*written.values()), trained)
    assert again["state_type"] == "COMPLETED"
    assert len(api.runs_to(f"{roots['DESTINATION']}/gpt/global_step3")) == 1
    assert (refused["state_type"], "cannot be given another config" in refused["state"]["message"]) == ("FAILED", True)
