"""Storage options that name Prefect blocks. Blocks are read as documents, so no integration needs installing."""

from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any

from prefect import get_client
from prefect.exceptions import ObjectNotFound

from shardflow.credentials import BLOCK_PREFIX, remember
from shardflow.errors import UsageError
from shardflow.formats.settings_errors import nearest

#: The fields of the integrations' credential blocks, and what fsspec calls them.
_OPTION_NAMES = {
    "aws_access_key_id": "key",
    "aws_secret_access_key": "secret",
    "aws_session_token": "token",
    "profile_name": "profile",
    "region_name": "region_name",
    "endpoint_url": "endpoint_url",
    "minio_root_user": "key",
    "minio_root_password": "secret",
    "service_account_file": "token",
    "service_account_info": "token",
    "project": "project",
    "connection_string": "connection_string",
}

#: Options whose blocks were read, each with the form that it was given in.
_read: ContextVar[tuple[tuple[Mapping[str, Any], Mapping[str, Any]], ...]] = ContextVar("read", default=())


def with_blocks_read(options: Mapping[str, Any]) -> dict[str, Any]:
    """`block: TYPE/NAME` stands for several options, and a value `block:secret/NAME` for one."""
    values = _block_options(str(options["block"])) if "block" in options else {}
    for key, value in options.items():
        if key != "block":
            values[key] = _secret(value) if isinstance(value, str) and value.startswith(BLOCK_PREFIX) else value
    remember({"storage_options": values})
    if values != options:
        _read.set((*_read.get(), (values, options)))
    return values


def as_given(options: Mapping[str, Any]) -> Mapping[str, Any]:
    """The names again, for a worker to read the blocks by itself."""
    return next((given for values, given in _read.get() if values == options), options)


def _document(reference: str) -> dict[str, Any]:
    kind, _, name = reference.removeprefix(BLOCK_PREFIX).strip().rpartition("/")
    kind = kind or "secret"
    with get_client(sync_client=True) as client:
        try:
            return client.read_block_document_by_name(name, kind, include_secrets=True).data
        except ObjectNotFound:
            documents = client.read_block_documents(include_secrets=False)
    names = [f"{found.block_type.slug}/{found.name}" for found in documents if found.block_type]
    hint = nearest(f"{kind}/{name}", names) if names else "Save it first, on the server that this run uses."
    raise UsageError(f"Prefect has no block {kind}/{name}. {hint}")


def _secret(reference: str) -> Any:
    data = _document(reference)
    if "value" not in data:
        raise UsageError(f"{reference} is not a Secret block. To use all of its fields, give it as the option `block`.")
    return data["value"]


def _block_options(reference: str) -> dict[str, Any]:
    data = _document(reference)
    if isinstance(data.get("value"), dict):
        return dict(data["value"])
    fields = data | (data.get("aws_client_parameters") or {})
    options = {option: fields[field] for field, option in _OPTION_NAMES.items() if fields.get(field)}
    if not options or fields.get("assume_role_arn"):
        raise UsageError(
            f"The block {reference} holds no credentials that shardflow can use. Use a block with the keys of AWS, "
            "MinIO, GCP or Azure and no role to assume, or a Secret that holds the options as a JSON object."
        )
    return options
