"""A bucket's name that breaks its service's rules gets that advice, and none about credentials or the network."""

import pytest

import shardflow
from shardflow.storage.bucket_names import naming_advice
from shardflow.storage.urls import open_store
from tests.support.cases import root_of
from tests.support.s3_stand_in import StandIn, serving

SOURCE = root_of("z2_bf16_dp3")


def assert_advised(url, options, advice):
    """As a source, as a destination, and as the place of one file."""
    for use in (
        lambda: shardflow.inspect(url, source_options=options),
        lambda: shardflow.export(SOURCE, url, destination_options=options),
        lambda: shardflow.migrate(SOURCE, url, destination_options=options),
        lambda: shardflow.write_trainer(
            {"trainer": "MultiTrainer", "worker": "Hogwild"}, url, destination_options=options
        ),
    ):
        with pytest.raises(shardflow.StorageError, match=advice) as caught:
            use()
        assert "credentials" not in str(caught.value)


@pytest.mark.parametrize("name", ["My_Bucket", "ab", "no such"])
def test_on_s3(name, s3):
    assert_advised(f"s3://{name}/run", None, "is not a valid bucket name. Check the URL: .* lowercase")


def test_a_server_in_place_of_the_bucket(s3):
    assert_advised("s3://localhost:9000/runs/llama", None, "is a server's address.* endpoint_url")


def test_a_service_with_looser_rules_is_used():
    with serving(StandIn()) as endpoint:
        store = open_store("s3://Old_Bucket/run", {"endpoint_url": endpoint})
        store.write("file", b"kept")
        assert store.read_whole("file") == b"kept"


@pytest.mark.parametrize("scheme", ["s3", "gs", "az"])
def test_no_name_at_all(scheme):
    with pytest.raises(shardflow.StorageError, match=f"names no bucket. Write it as {scheme}://bucket/folder"):
        shardflow.inspect(f"{scheme}://")


@pytest.mark.parametrize(
    ("service", "valid", "invalid"),
    [
        (
            "s3",
            ["abc", "a.b-c", "1" * 63, "runs--usw2-az1--x-s3"],
            ["a_b", "10.0.0.1", "a..b", "runs-", "x" * 64, "läufe"],
        ),
        ("gcs", ["a_b", "a" * 63 + ".example.com"], ["Runs", "a" * 64, "_runs"]),
        ("azure", ["a-b", "$root"], ["a--b", "a.b", "a_b"]),
    ],
)
def test_each_service_has_its_own_rules(service, valid, invalid):
    assert [name for name in valid + invalid if naming_advice(service, name)] == invalid
