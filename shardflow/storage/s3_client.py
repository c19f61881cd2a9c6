"""Requests to S3 through s3fs's client. The service's error code decides what happens after a failure."""

import asyncio
import functools
import random
import sys
import threading
import time
import weakref
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import aiohttp
import botocore.exceptions
import botocore.parsers
import s3fs
import urllib3.exceptions
from fsspec.asyn import sync

from shardflow.errors import StorageError
from shardflow.storage.base import release_frames
from shardflow.storage.bucket_names import naming_advice
from shardflow.storage.s3_wire import Wire, hold_back, signed
from shardflow.storage.secrets import HIDDEN, Secrets
from shardflow.storage.throttle import Throttle

Value = TypeVar("Value")

_FIRST_WAIT_S, _LONGEST_WAIT_S = 0.1, 10.0
#: An endpoint that has never answered is more likely wrong than down.
_TRIES_UNANSWERED, _TRIES, _TRIES_THROTTLED, _TRIES_EXPIRED, _TRIES_MISDIRECTED = 5, 10, 20, 5, 5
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
_MISDIRECTED = {"PermanentRedirect", "AuthorizationHeaderMalformed", "IllegalLocationConstraintException"}
_TOKEN_HEADERS = ("X-Amz-Security-Token", "x-amz-s3session-token")
#: The second line: bytes were changed or lost on their way to the store.
_TRANSIENT = {"RequestTimeout", "ConditionalRequestConflict", "InternalError", "OperationAborted"}
_TRANSIENT |= {"BadDigest", "XAmzContentChecksumMismatch", "XAmzContentSHA256Mismatch", "IncompleteBody"}
_CHECK_KEYS = (
    "Check the credentials (AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, AWS_PROFILE, "
    "or --source-option and --destination-option) and what they are allowed to do."
)
_CHECK_NETWORK = "Check the endpoint (AWS_ENDPOINT_URL) and the network, then run the same command again."
_CHECK_REGION = "Give the bucket's region, in AWS_DEFAULT_REGION or as the option region_name."
_REMEDIES = {
    "InvalidBucketName": "Check the bucket's name, which is the first part of the URL.",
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


class Settings(NamedTuple):
    """What the options, the environment and the profile say."""

    endpoint_url: str
    #: False under `request_checksum_calculation = when_required`, which is set for services that take no CRC.
    sends_crc: bool


def _status(error: botocore.exceptions.ClientError) -> int:
    return int(error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0))


class _Session:
    """One reading of the credentials, and what its client has learned since."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        self.fs = s3fs.S3FileSystem(**options)
        #: Buckets that have answered this client, which therefore knows their regions.
        self.located: set[str] = set()
        #: botocore's clients that have our handlers. Registering one again would cost a tenth of each request.
        self.handled: weakref.WeakSet[Any] = weakref.WeakSet()


class S3Client:
    """Shared by all the folders and threads of one side of a job."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        # Retries happen here alone: botocore's and s3fs's would multiply with them, and miss cut bodies.
        config: dict[str, Any] = {"retries": {"total_max_attempts": 1}, "max_pool_connections": 64, "read_timeout": 120}
        config |= {"connect_timeout": 10, **options.get("config_kwargs", {})}
        # A part's signed CRC32 already guards its body. Hashing it again costs both ends more than sending it does.
        config["s3"] = {"payload_signing_enabled": False, **config.get("s3", {})}
        self._given_calculation = config.get("request_checksum_calculation")
        # The store chooses each checksum. botocore's own would go in an aws-chunked body, which some services refuse.
        config["request_checksum_calculation"] = "when_required"
        self._options = {**options, "config_kwargs": config, "skip_instance_cache": True}
        self._secrets = Secrets(options)
        #: Tokens from a profile, a role or CreateSession are in no option and no variable.
        self._tokens: set[str] = set()
        self._session = _Session(self._options)
        self._defaults = {**self._session.fs.s3_additional_kwargs, **self._session.fs.req_kw}
        self._throttle = Throttle()
        self._answered = False
        #: After one request has used up its tries, those that clear up after it do not wait as long again.
        self._given_up = False
        self._renewing = threading.Lock()
        self._settings: dict[str, Settings] = {}
        self._wire: Wire | None = None

    def _note_tokens(self, request: Any, **_: Any) -> None:
        for token in filter(None, map(request.headers.get, _TOKEN_HEADERS)):
            text = token.decode() if isinstance(token, bytes) else token
            self._tokens.update(word for word in text.split() if len(word) > len(HIDDEN))

    def _hide(self, message: str) -> str:
        for token in tuple(self._tokens):
            message = message.replace(token, HIDDEN)
        return self._secrets.hide(message)

    async def _for_bucket(self, session: _Session, bucket: str) -> Any:
        await session.fs.set_session()
        client = await session.fs.get_s3(bucket)
        if client not in session.handled:
            client.meta.events.register("before-send.s3", self._note_tokens, unique_id="shardflow-note-tokens")
            client.meta.events.register("before-send.s3", hold_back, unique_id="shardflow-hold-back")
            session.handled.add(client)
        return client

    def _connect(self, bucket: str) -> Settings:
        session = self._session
        client = sync(session.fs.loop, self._for_bucket, session, bucket)
        calculation = self._given_calculation or session.fs.session.get_config_variable("request_checksum_calculation")
        return Settings(client.meta.endpoint_url, str(calculation).lower() != "when_required")

    def settings(self, bucket: str) -> Settings:
        if bucket not in self._settings:
            connect = functools.partial(self._connect, bucket)
            self._settings[bucket] = self.retried(f"Cannot reach {bucket}", bucket, connect, sends=False)
        return self._settings[bucket]

    async def _send(self, session: _Session, operation: str, bucket: str, fields: Mapping[str, Any]) -> Any:
        client = await self._for_bucket(session, bucket)
        model = client.meta.service_model.operation_model(client.meta.method_to_api_mapping[operation])
        accepted = {key: value for key, value in self._defaults.items() if key in model.input_shape.members}
        return await getattr(client, operation)(Bucket=bucket, **{**accepted, **fields})

    def call(self, operation: str, bucket: str, **fields: Any) -> Any:
        """One try."""
        session = self._session
        reply = sync(session.fs.loop, self._send, session, operation, bucket, fields)
        session.located.add(bucket)
        return reply

    def _locate(self, session: _Session, bucket: str) -> None:
        """The client follows a redirect to the bucket's region and remembers it. `Wire` does neither."""
        try:
            sync(session.fs.loop, self._send, session, "head_bucket", bucket, {})
        except botocore.exceptions.ClientError as error:
            if _status(error) == 429 or (_status(error) >= 500 and _status(error) != 501):
                raise
            # Access may be granted for a folder alone. The request itself meets any other refusal again.
        session.located.add(bucket)

    def transfer(
        self,
        operation: str,
        bucket: str,
        body: memoryview | None = None,
        guard: Callable[[], None] = lambda: None,
        **fields: Any,
    ) -> Any:
        """One try, sent from this thread as soon as `guard` returns. Returns botocore's raw response."""
        session = self._session
        if bucket not in session.located:
            self._locate(session, bucket)

        async def prepare() -> tuple[Wire, Any]:
            client = await self._for_bucket(session, bucket)
            verify = session.fs.client_kwargs.get("verify", session.fs.session.get_config_variable("ca_bundle"))
            self._wire = self._wire or Wire(client.meta, verify)
            return self._wire, await signed(client, operation, lambda: self._send(session, operation, bucket, fields))

        wire, request = sync(session.fs.loop, prepare)
        guard()
        return wire.send(request, body)

    def _renew(self, stale: _Session) -> None:
        """A new session reads the credentials afresh. Requests under way finish on the old one."""
        with self._renewing:
            if self._session is stale:
                self._session = _Session(self._options)

    def retried(self, failed: str, bucket: str, request: Callable[[], Value], sends: bool = True) -> Value:
        """`failed` begins the message of an error.

        Errors are raised outside the handlers, so that none is chained to a library's, which holds the signed request.
        """
        attempt, given_up, outer = 0, self._given_up, sys.exception()
        while True:
            attempt += 1
            session, sent = self._session, self._throttle.wait_for_turn()
            tries, remedy = _TRIES if self._answered else _TRIES_UNANSWERED, _CHECK_NETWORK
            final: StorageError | None = None
            try:
                result = request()
            except botocore.exceptions.ClientError as error:
                release_frames(error, outer)
                self._answered, tries, status = True, _TRIES, _status(error)
                code, said = (error.response.get("Error", {}).get(key) or "" for key in ("Code", "Message"))
                reason = self._hide(f"the store answered {code} ({said.rstrip('.')})")
                if code in _THROTTLED or status == 429:
                    self._throttle.refused(sent)
                    tries, remedy = _TRIES_THROTTLED, "Run the same command again, with fewer --workers."
                elif code in _EXPIRED or code == "400":  # A reply to HEAD has no body, and so no code.
                    self._renew(session)
                    tries, remedy = _TRIES_EXPIRED, "Renew the credentials if they have expired, and run it again."
                elif code in _MISDIRECTED or status in (301, 302, 307):
                    session.located.clear()
                    tries, remedy = _TRIES_MISDIRECTED, _CHECK_REGION
                elif (status < 500 or status in (501, 507)) and code not in _TRANSIENT:
                    remedy = _REMEDIES.get(code, _CHECK_KEYS if status in (401, 403) else "")
                    if code in ("InvalidBucketName", "NoSuchBucket"):
                        remedy = naming_advice("s3", bucket) or remedy
                    final = Refused(f"{failed}: {reason}. {remedy}".strip(), status, code)
            except _BROKEN_CONNECTION as error:
                release_frames(error, outer)
                reason = self._hide(str(error)).partition("\n")[0].rstrip(".:") or type(error).__name__
            except botocore.exceptions.NoCredentialsError:
                final = StorageError(f"{failed}: no credentials were found. {_CHECK_KEYS}")
            except (botocore.exceptions.BotoCoreError, TypeError, ValueError, RuntimeError) as error:
                first_line = " ".join(self._hide(str(error)).split()).partition(": Bucket name must")[0]
                advice = naming_advice("s3", bucket) if "Invalid bucket name" in first_line else ""
                final = StorageError(f"{failed}: {first_line}. {advice or 'Check the URL and its options.'}")
            else:
                self._answered = self._answered or sends
                self._given_up = self._given_up and not sends
                self._throttle.succeeded()
                return result
            if final:
                raise final
            if attempt >= tries or (given_up and attempt > 1):
                self._given_up = True
                raise StorageError(f"{failed} after {attempt} tries: {reason}. {remedy}")
            time.sleep(min(_FIRST_WAIT_S * 2 ** (attempt - 1), _LONGEST_WAIT_S) * random.uniform(0.5, 1.5))
