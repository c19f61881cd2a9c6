"""The manual's pages, and a way to run their commands without starting a process for each."""

import contextlib
import io
import logging
import re
from unittest import mock

from shardflow.cli import output
from shardflow.cli.main import make_app
from tests.support.paths import ROOT

GUIDES = sorted((ROOT / "docs" / "guides").glob("*.md"))
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")), *GUIDES]


def blocks(pages, *languages):
    found = (re.findall(r"(?ms)^```(\w+)\n(.*?)^```", page.read_text()) for page in pages)
    return [text for in_page in found for language, text in in_page if language in languages]


def printed_by(arguments):
    """What a terminal shows for a command, which must succeed."""
    logger, printed = logging.getLogger("shardflow"), io.StringIO()
    level = logger.level
    with mock.patch.multiple(logger, handlers=[], propagate=False):
        output.send_warnings_to_stderr()
        try:
            with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(printed):
                status = make_app(arguments[:1])(arguments, prog_name="shardflow", standalone_mode=False)
        finally:
            logger.setLevel(level)
    assert not status, printed.getvalue()
    return printed.getvalue()
