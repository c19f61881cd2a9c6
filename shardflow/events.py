"""Tells Prefect that a checkpoint was saved, and asks who listens. It needs only the standard library."""

import base64
import datetime
import http.client
import itertools
import json
import logging
import os
import re
import threading
import time
import urllib.request
import uuid
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from shardflow.errors import ShardflowError, UsageError
from shardflow.options.checks import several
from shardflow.options.credentials import refuse_option_as_address
from shardflow.options.fields import check_option
from shardflow.storage.addresses import local_path
from shardflow.storage.secrets import hide

CHECKPOINT_SAVED = "shardflow.checkpoint.saved"
_TIMEOUT_S = 10
_PAUSES_S = (1.0, 3.0)
#: A training step waits for `notify`, so it pauses less between tries, and returns after this long at the latest.
_QUICK_PAUSES_S, _LONGEST_CALL_S = (0.1, 0.4), 3.0
_PAGE = 200
_ID = "prefect.resource.id"


def notify(source: str | os.PathLike[str], *, api_url: str | None = None) -> bool:
    """Start the served configs that have a trigger and hold this checkpoint, and return whether Prefect was told.

    It takes at most 3 s. A failure is logged and never raised: a training job must outlive its orchestrator.
    """
    logger, told = logging.getLogger("shardflow"), threading.Event()

    def send() -> None:
        try:
            send_event(source, api_url, _QUICK_PAUSES_S)
            told.set()
        except Exception as error:
            logger.warning(hide(str(error) if isinstance(error, ShardflowError) else f"Cannot notify: {error!r}"))

    # A socket's timeout does not cover the search for the host's address, nor a server that answers byte by byte.
    sender = threading.Thread(target=send, name="shardflow-notify", daemon=True)
    try:
        sender.start()
    except RuntimeError:  # Python starts no thread while it shuts down, as in an `atexit` hook.
        send()
        return told.is_set()
    sender.join(_LONGEST_CALL_S)
    if sender.is_alive():
        logger.warning(f"Prefect has not answered in {_LONGEST_CALL_S:.0f} s. The event is still being sent.")
    return told.is_set()


def resource_id(location: str | os.PathLike[str]) -> str:
    """An address in the one form that triggers match."""
    url = os.fspath(location).strip()
    if (path := local_path(url)) is not None:
        return os.path.realpath(os.path.expanduser(path))
    scheme, _, rest = url.partition("://")
    scheme = {"s3a": "s3", "gcs": "gs"}.get(scheme.lower(), scheme.lower())
    return f"{scheme}://{rest.rstrip('/')}"


def send_event(source: str | os.PathLike[str], api_url: str | None = None, pauses: Sequence[float] = _PAUSES_S) -> str:
    """Returns the address that was sent."""
    api = _api(api_url)
    if not os.fspath(source).strip() or re.search(r"://[^/]*:[^/]*@|\?.*=", os.fspath(source)):
        raise UsageError("The checkpoint's address must be a path or a URL, with no password or query in it.")
    check_option("source", refuse_option_as_address, os.fspath(source), "The checkpoint's address")
    event = {
        "id": str(uuid.uuid4()),
        "occurred": datetime.datetime.now(datetime.UTC).isoformat(),
        "event": CHECKPOINT_SAVED,
        "resource": {_ID: resource_id(source)},
    }
    _post(api, "/events", [event], "send the event to", pauses)
    return resource_id(source)


class Listener(NamedTuple):
    """A deployment that CHECKPOINT_SAVED starts. `match` has the globs that each label of the event must match."""

    deployment: str
    paused: bool
    match: dict[str, list[str]]

    @property
    def roots(self) -> str:
        return ", ".join(glob for glob in self.match.get(_ID, ()) if glob.endswith("*")) or "other events"

    def hears(self, address: str) -> bool:
        """By the rule of Prefect's server, in which `!` negates a glob. The event has no label but its address."""
        return all(
            label == _ID and any(fnmatchcase(address, glob.removeprefix("!")) != glob.startswith("!") for glob in globs)
            for label, globs in self.match.items()
        )


def listeners(api_url: str | None = None) -> list[Listener]:
    """Ask the server which of its automations run a deployment on CHECKPOINT_SAVED."""
    api, found = _api(api_url), []

    def read(kind: str) -> Iterator[Any]:
        for offset in itertools.count(0, _PAGE):
            page = json.loads(
                _post(api, f"/{kind}/filter", {"limit": _PAGE, "offset": offset}, f"read the {kind} from")
            )
            yield from page
            if len(page) < _PAGE:
                return

    try:
        flows = {flow["id"]: flow["name"] for flow in read("flows")}
        deployments = {deployment["id"]: deployment for deployment in read("deployments")}
        for automation in read("automations"):
            trigger = automation["trigger"]
            expected = any(fnmatchcase(CHECKPOINT_SAVED, name) for name in trigger.get("expect") or ["*"])
            if not (automation["enabled"] and trigger.get("posture") == "Reactive" and expected):
                continue
            match = {label: list(several(globs)) for label, globs in trigger["match"].items()}
            for action in automation["actions"]:
                if action["type"] == "run-deployment" and (one := deployments.get(action["deployment_id"])):
                    found.append(Listener(f"{flows[one['flow_id']]}/{one['name']}", one["paused"], match))
    except (ValueError, LookupError, TypeError, AttributeError):
        raise ShardflowError(f"The answer from {api} is not that of a Prefect API.") from None
    return sorted(found, key=lambda one: one.deployment)


def _api(api_url: str | None) -> str:
    api = (api_url or os.environ.get("PREFECT_API_URL", "")).strip().rstrip("/")
    if not re.match(r"https?://[^@]+$", api):
        raise UsageError("Set PREFECT_API_URL to the Prefect API that `shardflow serve` uses, with no password in it.")
    return api


def _post(api: str, path: str, body: object, purpose: str, pauses: Sequence[float] = _PAUSES_S) -> bytes:
    request = urllib.request.Request(api + path, json.dumps(body).encode(), {"Content-Type": "application/json"})
    if auth := os.environ.get("PREFECT_API_AUTH_STRING"):
        request.add_unredirected_header("Authorization", f"Basic {base64.b64encode(auth.encode()).decode()}")
    elif key := os.environ.get("PREFECT_API_KEY"):
        request.add_unredirected_header("Authorization", f"Bearer {key.strip()}")
    for pause in (*pauses, 0):
        try:
            with urllib.request.urlopen(request, timeout=_TIMEOUT_S) as reply:
                return bytes(reply.read())
        except (OSError, ValueError, http.client.HTTPException) as error:
            status = getattr(error, "code", None)
            cause = f"HTTP {status}" if status else str(getattr(error, "reason", type(error).__name__))
            if status and status < 500:
                break
        time.sleep(pause)
    raise ShardflowError(
        f"Cannot {purpose} the Prefect API at {api} ({cause}).\n"
        "Check PREFECT_API_URL, which usually ends in /api, and PREFECT_API_AUTH_STRING if the server has a password."
    )
