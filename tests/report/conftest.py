"""A real browser, offline. Any request or console error fails a test."""

import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from pytest_gpumem.report import write_report

IN_CI = bool(os.environ.get("CI"))  # read now, since the variable is hidden from the tests
BROWSERS = ("chromium", "chromium-browser", "google-chrome")
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]


@pytest.fixture(scope="module")
def browser():
    executable = next(filter(None, map(shutil.which, BROWSERS)), None)
    if executable is None:
        stop = pytest.fail if IN_CI else pytest.skip
        stop(f"the HTML report's tests need one of {', '.join(BROWSERS)} on PATH")
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable, args=QUIET)


@pytest.fixture
def open_report(browser, tmp_path):
    page, path, problems = browser.new_page(offline=True), tmp_path / "report.html", []
    page.on("console", lambda entry: entry.type == "error" and problems.append(entry.text))
    page.on("pageerror", lambda error: problems.append(error))
    page.on("dialog", lambda dialog: (problems.append(dialog.message), dialog.dismiss()))
    page.on("request", lambda sent: sent.url != path.as_uri() and problems.append(sent.url))

    def open_report(results=None, link=""):
        """With no results, the page that the test has written to report.html."""
        if results:
            write_report("html", results, path)
        page.goto(path.as_uri() + link)
        return page

    yield open_report
    page.close()
    assert problems == []
