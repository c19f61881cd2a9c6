"""Delivers alerts to Prefect's notification blocks and to webhooks."""

import logging
import re
from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import quote, urlsplit

from prefect.blocks.abstract import NotificationBlock
from prefect.blocks.core import Block
from prefect.blocks.webhook import Webhook
from prefect.utilities.asyncutils import run_coro_as_sync
from pydantic import SecretStr

from shardflow.errors import UsageError
from shardflow.storage.secrets import BLOCK_PREFIX, HIDDEN

_BLOCK = re.compile(r"[a-z0-9-]+/[a-z0-9-]+")
#: What chat services, mail and Prefect's templates read as links, mentions, markup or placeholders.
_MARKUP = re.compile(rf"{re.escape(HIDDEN)}|[<>&\[\]{{}}*@|~\\\x00-\x1f\x7f]")


def _is_url(receiver: str) -> bool:
    return receiver.lower().startswith(("http://", "https://"))


def checked_receiver(given: str) -> str:
    """A webhook's URL, or a block as `TYPE/NAME`. A URL is often a secret, so no message shows it."""
    receiver = given.strip()
    if _BLOCK.fullmatch(block := receiver.removeprefix(BLOCK_PREFIX).strip()):
        return block
    if not _is_url(receiver) or not re.fullmatch(r"\w+://[^\s/?#]+\S*", receiver):
        raise ValueError(
            "give a webhook's http:// or https:// URL, or a block as TYPE/NAME, such as slack-webhook/team"
        )
    return receiver


def inert(text: str) -> str:
    """One line that no receiver renders as markup. Such characters are written as in a URL, so `<` is `%3C`."""
    line = re.sub(r'[`"]', "'", " ".join(text.split()))
    return _MARKUP.sub(lambda match: HIDDEN if match[0] == HIDDEN else quote(match[0]).replace("~", "%7E"), line)


def deliver(receivers: Sequence[str], subject: str, body: str, fields: Mapping[str, Any]) -> bool:
    """Return whether any receiver took the alert. One that did not is logged, and nothing is raised."""
    return any([_deliver(receiver, inert(subject), inert(body), fields) for receiver in receivers])  # noqa: C419


def _deliver(receiver: str, subject: str, body: str, fields: Mapping[str, Any]) -> bool:
    try:
        block: Any = Webhook(url=SecretStr(receiver)) if _is_url(receiver) else _load(receiver)
        if isinstance(block, Webhook):
            reply: Any = run_coro_as_sync(block.call({"text": f"{subject}\n{body}", **fields}))
            reply.raise_for_status()
        else:
            with block.raise_on_failure():
                if (sending := block.notify(body, subject)) is not None:  # Some blocks can only be awaited.
                    run_coro_as_sync(sending)
    except Exception as error:  # A block is another package's code, and its errors can quote its URL.
        status = getattr(getattr(error, "response", None), "status_code", None)
        cause = str(error) if isinstance(error, UsageError) else f"HTTP {status}" if status else type(error).__name__
        name = f"the webhook at {_host(receiver)}" if _is_url(receiver) else f"the block {receiver}"
        logging.getLogger("shardflow").warning(f"An alert was not delivered to {name} ({cause}): {subject}")
        return False
    return True


def _host(url: str) -> str:
    return urlsplit(re.sub(r"[\[\]]", "", url)).netloc.rpartition("@")[2]


def _load(name: str) -> Block:
    import prefect.blocks.notifications  # noqa: F401  # It registers Prefect's own types.

    try:
        block = Block.load(name, _sync=True)  # type: ignore[call-arg]
    except ValueError:
        raise UsageError("Prefect has no such block, or its type is not installed here") from None
    if not isinstance(block, Webhook | NotificationBlock):
        raise UsageError("it is neither a notification block nor a webhook")
    return block
