import pytest

from shardflow.formats.megatron import writer
from tests.support.megatron import start_megatron


@pytest.fixture(scope="session")
def megatron(tmp_path_factory):
    with start_megatron(tmp_path_factory.mktemp("megatron")) as oracle:
        yield oracle


@pytest.fixture(autouse=True)
def chunks_as_for_a_large_model(monkeypatch):
    monkeypatch.setattr(writer, "WHOLE_BYTES", 64)
