"""Two S3 services with different keys, and what goes wrong between them."""

import itertools
import json
import random
import re
import uuid

import pytest
import s3fs

import shardflow
from tests.support import servers
from tests.support.buckets import download, upload
from tests.support.cases import DATA, files_in, root_of
from tests.support.proxy import proxy

pytestmark = pytest.mark.skipif(not servers.find_minio(), reason="moto checks no credentials and no checksums")
SMALL = root_of("z2_bf16_dp3")


@pytest.fixture(scope="module")
def second_service(tmp_path_factory):
    keys = {"key": "second-cloud", "secret": "second-cloud-secret"}
    with servers.s3_server(tmp_path_factory.mktemp("second"), **keys) as endpoint:
        yield keys | {"endpoint_url": endpoint}


@pytest.fixture
def other(second_service):
    client = s3fs.S3FileSystem(**second_service, skip_instance_cache=True, use_listings_cache=False)
    client.bucket = f"test-{uuid.uuid4().hex}"
    client.mkdir(client.bucket)
    return client


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr("shardflow.storage.s3_client._FIRST_WAIT_S", 0.005)


def data_reads(log):
    return [request for request in log if request.headers["Range"] and request.path.endswith(".pt")]


def test_between_two_services_with_their_own_keys(s3, other, second_service, cli):
    tree = DATA / "hf_trainer_z3_bf16_dp2" / "checkpoint"
    url, destination = upload(s3, tree, "run"), f"s3://{other.bucket}/copy"
    flags = [word for pair in second_service.items() for word in ("--destination-option", "=".join(pair))]
    assert "Check the credentials" in cli("migrate", url, destination, *flags[-2:], status=1).stderr
    assert "Copied and verified" in cli("migrate", url, destination, *flags).stdout
    assert download(other, "copy") == files_in(tree) == download(s3, "run")
    assert all(b"second-cloud" not in other.cat_file(key) for key in other.find(other.bucket))
    with proxy(second_service["endpoint_url"]) as (endpoint, log):
        again = shardflow.migrate(url, destination, destination_options=second_service | {"endpoint_url": endpoint})
    assert again.status == "unchanged"
    assert {request.method for request in log} <= {"GET", "HEAD"} and data_reads(log) == []
    assert shardflow.verify(destination, source_options=second_service).files == 22


def test_parts_that_the_store_checked_are_not_read_back(large, other, second_service):
    with proxy(second_service["endpoint_url"]) as (endpoint, log):
        options = second_service | {"endpoint_url": endpoint}
        shardflow.migrate(large[0], f"s3://{other.bucket}/copy", destination_options=options)
    assert all(request.headers["x-amz-checksum-crc32"] for request in log if "partNumber" in request.path)
    assert data_reads(log) == []
    assert download(other, "copy") == files_in(large[0])


def test_within_one_service_the_server_copies(large, s3, s3_endpoint):
    url = upload(s3, large[0], "run")
    with proxy(s3_endpoint) as (endpoint, log):
        options = {"endpoint_url": endpoint}
        shardflow.migrate(url, f"s3://{s3.bucket}/copy", source_options=options, destination_options=options)
    assert sum(int(request.headers["Content-Length"] or 0) for request in log) < 100_000
    assert download(s3, "copy") == files_in(large[0])


def test_an_object_of_the_same_size_is_not_taken_for_the_copy(s3):
    destination = upload(s3, SMALL, "copy")
    assert shardflow.migrate(SMALL, destination).copied_bytes == 0
    key = f"{destination}/global_step3/mp_rank_00_model_states.pt"
    s3.pipe_file(key, s3.cat_file(key)[::-1])
    with pytest.raises(shardflow.DestinationError, match="mp_rank_00_model_states"):
        shardflow.migrate(SMALL, destination)
    shardflow.migrate(SMALL, destination, overwrite=True)
    assert download(s3, "copy") == files_in(SMALL)


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 10))])
def test_one_request_in_ten_fails(seed, large, s3, s3_endpoint, other, second_service):
    url, chance, failures = upload(s3, large[0], "run"), random.Random(seed), []
    kinds = itertools.cycle([(500, "InternalError"), "cut", (503, "SlowDown"), "lose", (502, "BadGateway"), "flip"])

    def fault(request):
        kind = next(kinds) if chance.random() < 0.1 else None
        failures.extend([kind] * bool(kind))
        return "lose" if kind == "flip" and request.method != "PUT" else kind

    with proxy(s3_endpoint, fault) as (first, _), proxy(second_service["endpoint_url"], fault) as (second, _):
        sides = {"source_options": {"endpoint_url": first}}
        sides["destination_options"] = second_service | {"endpoint_url": second}
        shardflow.reshape(url, f"s3://{other.bucket}/new", dp=2, **sides)
        shardflow.migrate(url, f"s3://{other.bucket}/copy", **sides)
    assert len(failures) > 12
    assert download(other, "new") == large[1]
    assert download(other, "copy") == files_in(large[0])
    assert other.list_multipart_uploads(other.bucket) == []


@pytest.mark.parametrize("operation", ["POST .*uploads", "POST .*uploadId", "PUT .*lease", "DELETE "])
def test_a_request_that_worked_and_whose_reply_was_lost(operation, s3, s3_endpoint, tmp_path):
    seen = set()

    def fault(request):
        line = f"{request.method} {request.path}"
        if re.match(operation, line) and line not in seen:
            seen.add(line)
            return "lose"

    shardflow.reshape(SMALL, tmp_path, dp=2)
    with proxy(s3_endpoint, fault) as (endpoint, _):
        shardflow.reshape(SMALL, f"s3://{s3.bucket}/new", dp=2, destination_options={"endpoint_url": endpoint})
    assert seen and download(s3, "new") == files_in(tmp_path)
    assert s3.list_multipart_uploads(s3.bucket) == []


def test_throttling_slows_every_thread(s3, s3_endpoint, tmp_path):
    url = upload(s3, root_of("z3_bf16_dp4_subgroups"), "run")
    with proxy(s3_endpoint, lambda request: (503, "SlowDown") if 5 < request.number <= 9 else None) as (endpoint, log):
        shardflow.export(url, tmp_path, source_options={"endpoint_url": endpoint})
    # Requests that were never refused themselves keep their distance too.
    assert log[13].time - log[9].time > 0.02
    assert shardflow.verify(root_of("z3_bf16_dp4_subgroups"), tmp_path).equal


def test_expired_credentials_are_read_again(s3, other, second_service, tmp_path, monkeypatch):
    def save(key, secret):
        (tmp_path / "credentials").write_text(f"[job]\naws_access_key_id={key}\naws_secret_access_key={secret}\n")

    def fault(request):
        if "Credential=yesterday/" in request.headers["Authorization"]:
            save(second_service["key"], second_service["secret"])
            return 400, "ExpiredToken"

    save("yesterday", "no-longer-valid")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    with proxy(second_service["endpoint_url"], fault) as (endpoint, _):
        options = {"profile": "job", "endpoint_url": endpoint}
        shardflow.migrate(SMALL, f"s3://{other.bucket}/copy", destination_options=options)
    assert download(other, "copy") == files_in(SMALL)


def test_refused_credentials_are_not_tried_again(s3, s3_endpoint):
    with (
        proxy(s3_endpoint, lambda request: (403, "AccessDenied")) as (endpoint, log),
        pytest.raises(shardflow.StorageError, match=r"AccessDenied.*Check the credentials"),
    ):
        shardflow.validate(f"s3://{s3.bucket}/run", source_options={"endpoint_url": endpoint})
    assert len(log) == 1


def test_after_a_lost_connection_finished_parts_are_not_sent_again(large, s3, s3_endpoint):
    parts, destination = [], f"s3://{s3.bucket}/copy"

    def fault(request):
        parts.extend([request.path] * ("partNumber" in request.path))
        return "lose" if len(parts) > 6 else None

    with proxy(s3_endpoint, fault) as (endpoint, _), pytest.raises(shardflow.StorageError, match="after 10 tries"):
        shardflow.migrate(
            large[0], destination, workers=1, memory="12MiB", destination_options={"endpoint_url": endpoint}
        )
    with proxy(s3_endpoint) as (endpoint, log):
        shardflow.migrate(large[0], destination, destination_options={"endpoint_url": endpoint})
    assert parts[0] not in [request.path for request in log]
    assert download(s3, "copy") == files_in(large[0])
    assert s3.list_multipart_uploads(s3.bucket) == []


def test_archived_objects_are_reported_before_anything_is_copied(s3, s3_endpoint, tmp_path, caplog):
    def edit(request, content):
        return content.replace(b">STANDARD<", b">GLACIER<") if "checkpoint-2%2Fglobal" in request.path else content

    url = upload(s3, DATA / "hf_trainer_z3_bf16_dp2" / "checkpoint", "run")
    with (
        proxy(s3_endpoint, edit=edit) as (endpoint, log),
        pytest.raises(shardflow.CheckpointError, match="checkpoint-2/global_step2: It holds archived objects"),
    ):
        shardflow.migrate(url, tmp_path, source_options={"endpoint_url": endpoint})
    assert not any("global_step2" in request.path for request in data_reads(log))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["checkpoint-4", "shardflow-manifest.json"]
    assert "checkpoint-2/global_step2" in json.loads((tmp_path / "shardflow-manifest.json").read_text())["left_out"]


def test_requester_pays_a_kms_key_and_a_storage_class_are_sent(s3, s3_endpoint):
    url = upload(s3, SMALL, "run")
    with proxy(s3_endpoint) as (endpoint, log):
        options = {"endpoint_url": endpoint, "requester_pays": "true"}
        stored = options | {"storage_class": "reduced_redundancy"}
        shardflow.export(url, f"s3://{s3.bucket}/new", source_options=options, destination_options=stored)
        assert all(request.headers["x-amz-request-payer"] == "requester" for request in log)
        assert s3.info(f"{s3.bucket}/new/model.safetensors")["StorageClass"] == "REDUCED_REDUNDANCY"
        with pytest.raises(shardflow.StorageError, match="KMS"):  # This MinIO has none.
            shardflow.export(url, f"s3://{s3.bucket}/kms", destination_options=options | {"kms_key": "alias/runs"})
    assert "alias/runs" in [request.headers["x-amz-server-side-encryption-aws-kms-key-id"] for request in log]


def test_a_listing_of_more_than_a_thousand_keys(s3, tmp_path):
    """The rank files sort after the others, and so are on the second page."""
    url = upload(s3, SMALL, "run")
    s3.pipe({f"{url}/global_step3/a{number}.txt": str(number).encode() for number in range(1010)})
    assert shardflow.migrate(url, tmp_path, dry_run=True).folders[0].files == 1014
    assert shardflow.validate(url).files == 4


def test_over_tls_the_certificate_is_checked(large, tmp_path, monkeypatch):
    with servers.s3_server(tmp_path, tls=True) as endpoint:
        options = {"endpoint_url": endpoint, "verify": str(tmp_path / "certs" / "public.crt")}
        client = s3fs.S3FileSystem(endpoint_url=endpoint, client_kwargs={"verify": options["verify"]})
        client.bucket = "secure"
        client.mkdir(client.bucket)
        with pytest.raises(shardflow.StorageError, match="SSL"):
            shardflow.migrate(large[0], "s3://secure/run", destination_options={"endpoint_url": endpoint})
        shardflow.migrate(large[0], "s3://secure/run", destination_options=options)
        monkeypatch.setenv("AWS_CA_BUNDLE", options.pop("verify"))
        shardflow.reshape(
            "s3://secure/run", "s3://secure/new", dp=2, source_options=options, destination_options=options
        )
        assert download(client, "new") == large[1]


def test_connections_are_used_again(large, s3, s3_endpoint, tmp_path):
    url = upload(s3, large[0], "run")
    with proxy(s3_endpoint) as (endpoint, log):
        shardflow.migrate(url, tmp_path, workers=1, memory="2MiB", source_options={"endpoint_url": endpoint})
    assert len({request.port for request in data_reads(log)}) < len(data_reads(log)) / 4
