"""Azure through adlfs on Azurite, and Google Cloud Storage through gcsfs on an emulator."""

import os
import uuid

import fsspec
import pytest

import shardflow
from tests.storage.test_bucket_names import assert_advised
from tests.support import released, servers
from tests.support.buckets import upload
from tests.support.cases import DATA, files_in, root_of
from tests.support.interference import midway


@pytest.fixture(scope="module", params=["az", "gs"])
def service(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    if request.param == "gs":
        with servers.gcs_emulator(folder) as endpoint:
            yield "gs", {"token": "anon", "endpoint_url": endpoint, "project": "tests"}
    elif servers.AZURITE.exists() or os.environ.get("CI"):
        with servers.azurite(folder) as connection:
            yield "az", {"connection_string": connection}
    else:
        pytest.skip("Azurite is not installed; it needs npm")


class Cloud:
    def __init__(self, scheme, options):
        self.options, self.bucket = options, f"test-{uuid.uuid4().hex}"
        self.url = f"{scheme}://{self.bucket}"
        self.fs = fsspec.filesystem(scheme, skip_instance_cache=True, **options)
        self.fs.mkdir(self.bucket)

    def files(self, prefix):
        self.fs.invalidate_cache()
        keys = [key for key in self.fs.find(f"{self.bucket}/{prefix}/") if "shardflow-manifest" not in key]
        return {key.removeprefix(f"{self.bucket}/{prefix}/"): self.fs.cat_file(key) for key in keys}


@pytest.fixture
def cloud(service):
    return Cloud(*service)


def test_a_tree_goes_there_from_s3_and_back_to_disk(cloud, s3, tmp_path):
    tree, there = DATA / "hf_trainer_z3_bf16_dp2" / "checkpoint", f"{cloud.url}/runs"
    url = upload(s3, tree, "run")
    s3.pipe_file(f"{url}/empty", b"")
    wanted = files_in(tree) | {"empty": b""}
    shardflow.migrate(url, there, destination_options=cloud.options)
    assert cloud.files("runs") == wanted
    assert shardflow.migrate(url, there, destination_options=cloud.options).status == "unchanged"
    assert shardflow.verify(there, source_options=cloud.options).files == 23
    shardflow.migrate(there, tmp_path, source_options=cloud.options)
    assert files_in(tmp_path) == wanted


def test_a_conversion_in_parts_is_interrupted_and_goes_on(cloud, large):
    def interrupt():
        raise KeyboardInterrupt

    for path, data in files_in(large[0]).items():
        cloud.fs.pipe_file(f"{cloud.bucket}/run/{path}", data)
    options = {"dp": 2, "source_options": cloud.options, "destination_options": cloud.options}
    with midway(interrupt), pytest.raises(KeyboardInterrupt):
        shardflow.reshape(f"{cloud.url}/run", f"{cloud.url}/new", workers=1, memory="8MiB", **options)
    assert all(path.startswith(".shardflow/") for path in cloud.files("new"))
    assert shardflow.reshape(f"{cloud.url}/run", f"{cloud.url}/new", **options).units_resumed > 0
    assert cloud.files("new") == large[1]


@pytest.mark.parametrize("moment", released.MOMENTS)
def test_a_run_that_the_released_code_left_goes_on(cloud, tmp_path, moment):
    source, url = root_of("z2_bf16_dp3"), f"{cloud.url}/new"
    options = {"dp": 2, "destination_options": cloud.options}
    released.run("reshape", source, url, stop=moment, workers=1, memory="32KiB", **options)
    assert shardflow.reshape(source, url, **options).units_resumed > 0
    shardflow.reshape(source, tmp_path, dp=2)
    assert cloud.files("new") == files_in(tmp_path)


def test_a_source_replaced_during_the_run_is_refused(cloud, tmp_path):
    shardflow.migrate(root_of("z2_bf16_dp3"), f"{cloud.url}/run", destination_options=cloud.options)
    key = f"{cloud.bucket}/run/global_step3/bf16_zero_pp_rank_2_mp_rank_00_optim_states.pt"
    spoiled = cloud.fs.cat_file(key)[::-1]
    with (
        midway(lambda: cloud.fs.pipe_file(key, spoiled)),
        pytest.raises(shardflow.CheckpointError, match=r"rank_2.* was replaced"),
    ):
        shardflow.reshape(f"{cloud.url}/run", tmp_path, workers=1, memory="16KiB", source_options=cloud.options)
    assert files_in(tmp_path) == {}


def test_a_refusal_shows_no_key(cloud, cli):
    if "connection_string" not in cloud.options:
        pytest.skip("the emulator checks no credentials")
    wrong = cloud.options["connection_string"].replace("AccountKey=", "AccountKey=aHVudGVyMmh1")
    done = cli("validate", cloud.url, "--source-option", f"connection_string={wrong}", status=1)
    assert cloud.url in done.stderr and "aHVudGVyMmh1" not in done.stderr


def test_the_source_is_no_destination_under_another_scheme(cloud):
    source, options = f"{cloud.url}/run", {"source_options": cloud.options, "destination_options": cloud.options}
    shardflow.migrate(root_of("z2_bf16_dp3"), source, destination_options=cloud.options)
    same = source.replace("az://", "abfs://").replace("gs://", "gcs://")
    for verb in (shardflow.reshape, shardflow.migrate):
        with pytest.raises(shardflow.DestinationError, match="overlaps the source"):
            verb(source, same, overwrite=True, **options)


def test_a_name_that_is_not_valid_gets_the_services_rule(service):
    scheme, options = service
    assert_advised(f"{scheme}://My_Runs/llama", options, "'My_Runs' is not a valid (bucket|container) name")
