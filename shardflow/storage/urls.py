"""From an address and its options to a store."""

import inspect
import json
import os
from collections.abc import Mapping
from typing import Any

from shardflow.errors import StorageError, UsageError
from shardflow.options.credentials import refuse_credentials
from shardflow.storage import addresses
from shardflow.storage.base import Entry, Store
from shardflow.storage.local import LocalStore
from shardflow.storage.secrets import ENVIRONMENT_PREFIX, Secrets

_S3_CLIENT_OPTIONS = ("region_name", "verify")
_TEXT_OPTIONS = {"key", "secret", "token", "password", "username", "profile", "account_key", "account_name"}
_TEXT_OPTIONS |= {"sas_token", "client_secret", "kms_key"}
_SERVICES = {"gs": "gcs", "gcs": "gcs", "az": "azure", "abfs": "azure", "abfss": "azure"}


def open_store(url: str, options: Mapping[str, Any] | None = None) -> Store:
    """`options` are fsspec's. A value `env:NAME` is read from this process's environment."""
    refuse_credentials(url)
    if (path := addresses.local_path(url)) is not None:
        return LocalStore(path)
    scheme, _, rest = url.partition("://")
    scheme = scheme.lower()
    resolved = {key: _resolve(key, value) for key, value in (options or {}).items()}
    if scheme in ("s3", "s3a", *_SERVICES) and not rest.strip("/"):
        raise StorageError(f"{url} names no bucket. Write it as {scheme}://bucket/folder.")
    if scheme in ("s3", "s3a"):
        store = _open_s3(url, rest.strip("/"), resolved)
    else:
        store = _open_generic(f"{scheme}://{rest}", scheme, resolved)
    store.opened_with = options or {}
    return store


def find_file(url: str, options: Mapping[str, Any] | None) -> tuple[Store, Entry | None]:
    """The folder that an address lies in, and the file there, if it names one."""
    refuse_credentials(url)
    folder, name = addresses.split(url)
    store = open_store(folder or ".", options)
    return store, store.stat(name) if name else None


def _resolve(key: str, value: Any) -> Any:
    if isinstance(value, str) and (key == "block" or value.startswith("block:")):
        raise UsageError(f"The storage option {key} names a Prefect block, which only a flow can read. Pass --prefect.")
    value = _from_environment(key, value)
    if not isinstance(value, str) or key in _TEXT_OPTIONS:
        return value
    try:
        return _from_environment(key, json.loads(value.lower() if value.lower() in ("true", "false") else value))
    except ValueError:
        return value


def _from_environment(key: str, value: Any) -> Any:
    """At any depth, since s3fs takes many credentials under `client_kwargs`."""
    if isinstance(value, dict):
        return {name: _from_environment(f"{key}.{name}", inner) for name, inner in value.items()}
    if not isinstance(value, str) or not value.startswith(ENVIRONMENT_PREFIX):
        return value
    name = value.removeprefix(ENVIRONMENT_PREFIX)
    if name not in os.environ:
        raise UsageError(f"The storage option {key} refers to the variable {name}, which is not set.")
    return os.environ[name]


def _open_s3(url: str, root: str, options: dict[str, Any]) -> Store:
    from shardflow.storage.s3 import S3Store  # s3fs takes over half a second to import.

    for holder in (options, options.get("client_kwargs")):
        refuse_credentials(str(holder.get("endpoint_url", "")) if isinstance(holder, dict) else "")
    client = {key: options.pop(key) for key in _S3_CLIENT_OPTIONS if key in options}
    try:
        return S3Store(root, {**options, "client_kwargs": {**options.get("client_kwargs", {}), **client}})
    except (TypeError, ValueError, KeyError, AttributeError) as error:
        raise UsageError(
            Secrets(options).hide(f"The storage options for {url} are not valid for s3fs: {error}.")
        ) from None


def _open_generic(url: str, scheme: str, options: dict[str, Any]) -> Store:
    import fsspec

    from shardflow.storage.generic import GenericStore
    from shardflow.storage.huggingface import HuggingFaceStore

    secrets, service = Secrets(options), _SERVICES.get(scheme)
    storing: dict[str, Any] = {key: options.pop(key) for key in ("kms_key", "storage_class") if key in options}
    if storing and not service:
        raise UsageError(f"{url} is on a store that takes no {' or '.join(storing)}.")
    try:
        filesystem, root = fsspec.core.url_to_fs(url, **options)
    except Exception as error:  # An unknown scheme, a missing package, or the file system's own errors.
        remedy = f"Install shardflow's `{service}` extra." if service and isinstance(error, ImportError) else ""
        reason = secrets.hide(str(error).rstrip("."))
        raise StorageError(f"Cannot open {url}: {reason}. {remedy or 'Check the URL and its options.'}") from None
    # Only a file system that lies in another takes these arguments. Any other would drop all from the `::` on.
    if "::" in url and not {"fo", "target_protocol"} & set(inspect.signature(type(filesystem).__init__).parameters):
        raise StorageError(f"Cannot open {url}: fsspec reads `::` as the start of another URL. Use a name without it.")
    root = root.rstrip("/") or root
    if service == "azure":
        from shardflow.storage.azure import AzureStore

        return AzureStore(url, root, filesystem, secrets, storing)
    if service == "gcs":
        from shardflow.storage.gcs import GcsStore

        return GcsStore("gs://", root, filesystem, secrets, storing)
    # What fsspec took off the front (the scheme, and a host if there is one) goes back on in messages.
    front = url.rstrip("/").removesuffix(root)
    kind = HuggingFaceStore if scheme == "hf" else GenericStore
    return kind(front if front != url.rstrip("/") else f"{scheme}://", root, filesystem, secrets)
