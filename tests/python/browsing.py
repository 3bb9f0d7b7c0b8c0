"""Headless Chromium, for the tests of the chat page."""

import contextlib
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

TIMEOUT_MS = 60_000
QUIET = ["--disable-background-networking", "--disable-component-update", "--no-proxy-server"]
QUIET += ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--disable-gpu"]


@contextlib.contextmanager
def chromium():
    program = shutil.which("chromium")
    if not program:
        pytest.skip("there is no chromium on the PATH: scripts/packages.sh install browser")
    expect.set_options(timeout=TIMEOUT_MS)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=QUIET)
        yield browser
        browser.close()


@contextlib.contextmanager
def visit(browser, url, **options):
    """A tab, which must end with no script error, no blocked load and no request to elsewhere."""
    with browser.new_context(**options) as context:
        context.set_default_timeout(TIMEOUT_MS)
        page = context.new_page()
        faults = []
        context.on("request", lambda call: call.url.startswith(url) or faults.append(call.url))
        page.on("pageerror", faults.append)
        page.on("dialog", faults.append)
        page.on("console", lambda line: "Policy" in line.text and faults.append(line.text))
        page.goto(url)
        yield page
        assert not faults, faults
