"""Requests to S3 through s3fs's client. The service's error code decides what happens after a failure."""

import asyncio
import contextlib
import functools
import random
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import aiohttp
import botocore.exceptions
import botocore.parsers
import s3fs
import urllib3.exceptions
from fsspec.asyn import sync

from shardflow.errors import StorageError
from shardflow.storage.s3_wire import Wire, signed
from shardflow.storage.secrets import Secrets
from shardflow.storage.throttle import Throttle

Value = TypeVar("Value")

_FIRST_WAIT_S, _LONGEST_WAIT_S = 0.1, 10.0
#: An endpoint that has never answered is more likely wrong than down.
_TRIES_UNANSWERED, _TRIES, _TRIES_THROTTLED, _TRIES_EXPIRED = 5, 10, 20, 5
_BROKEN_CONNECTION = (
    botocore.exceptions.ConnectionError,
    botocore.exceptions.HTTPClientError,
    botocore.exceptions.IncompleteReadError,
    botocore.parsers.ResponseParserError,
    aiohttp.ClientError,
    urllib3.exceptions.HTTPError,
    asyncio.IncompleteReadError,
    ConnectionError,
    TimeoutError,
)
_THROTTLED = {"SlowDown", "SlowDownRead", "SlowDownWrite", "Throttling", "ThrottlingException"}
_THROTTLED |= {"RequestLimitExceeded", "TooManyRequests", "KMS.ThrottlingException"}
_EXPIRED = {"ExpiredToken", "ExpiredTokenException", "TokenRefreshRequired"}
#: The second line: bytes were changed or lost on their way to the store.
_TRANSIENT = {"RequestTimeout", "ConditionalRequestConflict", "InternalError", "OperationAborted"}
_TRANSIENT |= {"BadDigest", "XAmzContentChecksumMismatch", "XAmzContentSHA256Mismatch", "IncompleteBody"}
_CHECK_KEYS = (
    "Check the credentials (AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, AWS_PROFILE, "
    "or --source-option and --destination-option) and what they are allowed to do."
)
_CHECK_NETWORK = "Check the endpoint (AWS_ENDPOINT_URL) and the network, then run the same command again."
_REMEDIES = {
    "NoSuchBucket": "Check the bucket's name and the endpoint (AWS_ENDPOINT_URL). No bucket is ever created.",
    "NoSuchUpload": "The store dropped an unfinished upload. Run the same command again to redo it.",
    "InvalidObjectState": "The object is archived. Restore it first.",
    "RequestTimeTooSkewed": "Set this machine's clock.",
    "XMinioStorageFull": "Free some space and run the same command again; finished work is kept.",
}


class Refused(StorageError):
    """The service's final answer to a request."""

    def __init__(self, message: str, status: int = 0, code: str = "") -> None:
        super().__init__(message)
        self.status, self.code = status, code


class S3Client:
    """Shared by all the folders and threads of one side of a job."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        # Retries happen here alone: botocore's and s3fs's would multiply with them, and miss cut bodies.
        config: dict[str, Any] = {"retries": {"total_max_attempts": 1}, "max_pool_connections": 64, "read_timeout": 120}
        config |= {"connect_timeout": 10, **options.get("config_kwargs", {})}
        # A part's signed CRC32 already guards its body. Hashing it again costs both ends more than sending it does.
        config["s3"] = {"payload_signing_enabled": False, **config.get("s3", {})}
        self._options = {**options, "config_kwargs": config, "skip_instance_cache": True}
        self._secrets = Secrets(options)
        self._fs = s3fs.S3FileSystem(**self._options)
        self._defaults = {**self._fs.s3_additional_kwargs, **self._fs.req_kw}
        self._throttle = Throttle()
        self._answered = False
        #: After one request has used up its tries, those that clear up after it do not wait as long again.
        self._given_up = False
        self._renewing = threading.Lock()
        self._settings: dict[str, Any] = {}
        self._wire: Wire | None = None
        #: Buckets that this session has asked something of, and so knows the region of.
        self._located: set[str] = set()

    async def _for_bucket(self, bucket: str) -> Any:
        filesystem = self._fs
        await filesystem.set_session()
        return await filesystem.get_s3(bucket)

    def settings(self, bucket: str) -> Any:
        """botocore's endpoint and config, as the options, the environment and the profile gave them."""
        if bucket not in self._settings:
            connect = functools.partial(sync, self._fs.loop, self._for_bucket, bucket)
            self._settings[bucket] = self.retried(f"Cannot reach {bucket}", connect, sends=False).meta
        return self._settings[bucket]

    async def _send(self, operation: str, bucket: str, **fields: Any) -> Any:
        client = await self._for_bucket(bucket)
        model = client.meta.service_model.operation_model(client.meta.method_to_api_mapping[operation])
        accepted = {key: value for key, value in self._defaults.items() if key in model.input_shape.members}
        return await getattr(client, operation)(Bucket=bucket, **(accepted | fields))

    def call(self, operation: str, bucket: str, **fields: Any) -> Any:
        """One try."""
        reply = sync(self._fs.loop, self._send, operation, bucket, **fields)
        self._located.add(bucket)
        return reply

    def transfer(self, operation: str, bucket: str, body: memoryview | None = None, **fields: Any) -> Any:
        """One try at a request that carries tensor data. Returns botocore's raw response."""
        if bucket not in self._located:
            with contextlib.suppress(botocore.exceptions.ClientError):  # The request itself meets any refusal again.
                self.call("head_bucket", bucket)
            self._located.add(bucket)

        async def prepare() -> tuple[Wire, Any]:
            client = await self._for_bucket(bucket)
            verify = self._fs.client_kwargs.get("verify", self._fs.session.get_config_variable("ca_bundle"))
            self._wire = self._wire or Wire(client.meta, verify)
            return self._wire, await signed(client, lambda: self._send(operation, bucket, **fields))

        wire, request = sync(self._fs.loop, prepare)
        return wire.send(request, body)

    def _renew(self, stale: Any) -> None:
        """A new session reads the credentials afresh. Requests under way finish on the old one."""
        with self._renewing:
            if self._fs is stale:
                self._fs, self._located = s3fs.S3FileSystem(**self._options), set()

    def retried(self, failed: str, request: Callable[[], Value], sends: bool = True) -> Value:
        """`failed` begins the message of an error."""
        attempt, given_up = 0, self._given_up
        while True:
            attempt += 1
            filesystem, sent = self._fs, self._throttle.wait_for_turn()
            tries, remedy = _TRIES if self._answered else _TRIES_UNANSWERED, _CHECK_NETWORK
            try:
                result = request()
            except botocore.exceptions.ClientError as error:
                self._answered, tries = True, _TRIES
                status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
                code, said = (error.response.get("Error", {}).get(key) or "" for key in ("Code", "Message"))
                reason = self._secrets.hide(f"the store answered {code} ({said.rstrip('.')})")
                if code in _THROTTLED or status == 429:
                    self._throttle.refused(sent)
                    tries, remedy = _TRIES_THROTTLED, "Run the same command again, with fewer --workers."
                elif code in _EXPIRED or code == "400":  # A reply to HEAD has no body, and so no code.
                    self._renew(filesystem)
                    tries, remedy = _TRIES_EXPIRED, "Renew the credentials if they have expired, and run it again."
                elif (status < 500 or status in (501, 507)) and code not in _TRANSIENT:
                    remedy = _REMEDIES.get(code, _CHECK_KEYS if status in (401, 403) else "")
                    raise Refused(f"{failed}: {reason}. {remedy}".strip(), status, code) from None
            except _BROKEN_CONNECTION as error:
                reason = self._secrets.hide(str(error).partition("\n")[0].rstrip(".:") or type(error).__name__)
            except botocore.exceptions.NoCredentialsError:
                raise StorageError(f"{failed}: no credentials were found. {_CHECK_KEYS}") from None
            except (botocore.exceptions.BotoCoreError, TypeError, ValueError, RuntimeError) as error:
                first_line = self._secrets.hide(" ".join(str(error).split()).partition(": Bucket name must")[0])
                raise StorageError(f"{failed}: {first_line}. Check the URL and its options.") from None
            else:
                self._answered = self._answered or sends
                self._given_up = self._given_up and not sends
                self._throttle.succeeded()
                return result
            if attempt >= tries or (given_up and attempt > 1):
                self._given_up = True
                raise StorageError(f"{failed} after {attempt} tries: {reason}. {remedy}")
            time.sleep(min(_FIRST_WAIT_S * 2 ** (attempt - 1), _LONGEST_WAIT_S) * random.uniform(0.5, 1.5))
