"""Headless Chromium, kept off the network."""

import contextlib
import os
import shutil

import pytest

_QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


def find_chromium():
    names = (os.environ.get("CHROMIUM", "chromium"), "chromium-browser", "google-chrome")
    return next(filter(None, map(shutil.which, names)), None)


@contextlib.contextmanager
def chromium():
    """Skips the test if there is no browser, except in CI."""
    if not (program := find_chromium()):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Install Chromium, or name a browser in $CHROMIUM.")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=program, args=_QUIET) as browser:
        yield browser


@contextlib.contextmanager
def opened(browser, path, **options):
    """A local file's page. It must ask for nothing else, log nothing and open no dialog."""
    address, trouble = path.resolve().as_uri(), []
    with contextlib.closing(browser.new_context(offline=True, **options)) as context:
        page = context.new_page()
        page.on("request", lambda request: request.url == address or trouble.append(request.url))
        page.on("console", lambda message: trouble.append(message.text))
        page.on("pageerror", lambda error: trouble.append(str(error)))
        page.on("dialog", lambda dialog: (trouble.append(dialog.message), dialog.dismiss()))
        page.goto(address)
        yield page
    assert not trouble, trouble
