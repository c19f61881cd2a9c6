import contextlib
import os
import subprocess
import sys
import tempfile
import uuid

import pytest
import s3fs
from hypothesis import HealthCheck, settings

import shardflow
from tests.support import servers
from tests.support.environment import isolate
from tests.support.orchestration import configured

pytest.register_assert_rewrite("tests.support.cases", "tests.support.oracle")
settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_configure(config):
    home = tempfile.TemporaryDirectory(prefix="shardflow-prefect-")
    config.add_cleanup(home.cleanup)
    isolate(home.name)
    if os.environ.get("CI") and not servers.find_minio():
        raise pytest.UsageError("CI must test against MinIO, and it is not installed.")


def pytest_terminal_summary(terminalreporter):
    if not servers.find_minio():
        terminalreporter.write_line("MinIO is not installed, so the S3 tests used moto, which only imitates S3.")


@pytest.fixture(scope="session")
def s3_endpoint(tmp_path_factory):
    with servers.s3_server(tmp_path_factory.mktemp("s3")) as endpoint:
        yield endpoint


@pytest.fixture
def s3(s3_endpoint, monkeypatch):
    """A client, with the name of a new bucket as its `bucket`."""
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3_endpoint)
    client = s3fs.S3FileSystem(endpoint_url=s3_endpoint, skip_instance_cache=True, use_listings_cache=False)
    client.bucket = f"test-{uuid.uuid4().hex}"
    client.mkdir(client.bucket)
    yield client
    for upload in client.list_multipart_uploads(client.bucket):  # MinIO lists them in every other bucket too.
        with contextlib.suppress(OSError):
            client.abort_mpu(client.bucket, upload["Key"], upload["UploadId"])


@pytest.fixture(scope="session")
def large(tmp_path_factory):
    """48 MB, so that files have several parts. With it, the local result of a reshape to DP 2."""
    from tests.support.cases import files_in
    from tests.support.synthetic import Model, Settings

    folder = tmp_path_factory.mktemp("large")
    root = Model([[(1501, 1000), (7,), (999, 1001)], [(1500, 1000)]]).save(folder / "source", Settings(3, 3))
    shardflow.reshape(root, folder / "wanted", dp=2)
    return root, files_in(folder / "wanted")


@pytest.fixture(scope="session")
def prefect_api(tmp_path_factory):
    with servers.prefect_server(tmp_path_factory.mktemp("prefect")) as api:
        yield api


@pytest.fixture
def server(prefect_api, monkeypatch):
    """The session's Prefect server, as the configured API of this process and its children."""
    monkeypatch.setenv("PREFECT_API_URL", prefect_api)
    with configured(prefect_api) as api:
        yield api


@pytest.fixture(scope="session")
def oracle(tmp_path_factory):
    from tests.support.oracle import start_oracle

    with start_oracle(tmp_path_factory.mktemp("oracle")) as started:
        yield started


@pytest.fixture
def cli():
    """Runs the command in a process of its own, and checks that it never shows a traceback."""

    def run(*arguments, status=0, **options):
        command = [sys.executable, "-m", "shardflow", *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
        assert "Traceback" not in done.stderr, done.stderr
        assert done.returncode == status, done.stderr
        return done

    return run
