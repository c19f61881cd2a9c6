"""Storage options that name Prefect blocks. Blocks are read as documents, so no integration needs installing.

Options that are given beside `block` win over the block's. Of an AWS or MinIO block's client parameters,
`endpoint_url`, `verify`, `verify_cert_path`, `use_ssl`, `api_version` and botocore's `config` are used, and any other
is refused. A certificate must be at its path on every worker.
"""

import logging
from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any

from prefect import get_client
from prefect.exceptions import ObjectNotFound

from shardflow.errors import UsageError
from shardflow.settings.errors import nearest
from shardflow.storage.secrets import BLOCK_PREFIX, remember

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
#: Fields that say nothing about the store. `assume_role_kwargs` counts only with a role, which is refused.
_UNUSED_FIELDS = {"aws_client_parameters", "assume_role_kwargs", "block_type_slug"}
_CLIENT_PARAMETERS = {"api_version", "use_ssl", "verify", "verify_cert_path", "endpoint_url", "config"}

#: Options whose blocks were read, each with the form that it was given in.
_read: ContextVar[tuple[tuple[Mapping[str, Any], Mapping[str, Any]], ...]] = ContextVar("read", default=())


def with_blocks_read(options: Mapping[str, Any]) -> dict[str, Any]:
    """`block: TYPE/NAME` stands for several options, and a value `block:secret/NAME` for one."""
    values = _block_options(str(options["block"])) if "block" in options else {}
    for key, value in options.items():
        if isinstance(value, Mapping) and isinstance(values.get(key), Mapping):
            values[key] = {**values[key], **value}
        elif key != "block":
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
    options = {option: data[field] for field, option in _OPTION_NAMES.items() if data.get(field)}
    options |= _client_options(reference, data.get("aws_client_parameters") or {})
    if not options or data.get("assume_role_arn"):
        raise UsageError(
            f"The block {reference} holds no credentials that shardflow can use. Use a block with the keys of AWS, "
            "MinIO, GCP or Azure and no role to assume, or a Secret that holds the options as a JSON object."
        )
    if unused := sorted({field for field, value in data.items() if value} - _OPTION_NAMES.keys() - _UNUSED_FIELDS):
        logging.getLogger("shardflow").warning(
            f"The block {reference} sets {', '.join(unused)}, which shardflow does not use."
        )
    return options


def _client_options(reference: str, parameters: Mapping[str, Any]) -> dict[str, Any]:
    """prefect-aws's `AwsClientParameters` as options of s3fs."""
    given = {name: value for name, value in parameters.items() if value not in (None, "", {})}
    if unknown := sorted(given.keys() - _CLIENT_PARAMETERS):
        raise UsageError(
            f"The block {reference} sets the client parameter {', '.join(unknown)}, which shardflow cannot apply. "
            "Remove it from the block, or use a Secret that holds s3fs's options as a JSON object."
        )
    options: dict[str, Any] = {name: given[name] for name in ("endpoint_url", "verify") if name in given}
    if "verify_cert_path" in given:
        options["verify"] = given["verify_cert_path"]
    if not given.get("use_ssl", True):
        options["use_ssl"] = False
    if "api_version" in given:
        options["client_kwargs"] = {"api_version": given["api_version"]}
    config = dict(given.get("config", {}))
    if config.get("signature_version") == "unsigned":
        del config["signature_version"]
        options["anon"] = True
    if isinstance(config.get("client_cert"), list):  # JSON has no tuples, and botocore ignores a list.
        config["client_cert"] = tuple(config["client_cert"])
    return options | ({"config_kwargs": config} if config else {})
