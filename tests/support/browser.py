"""Open a page in a real browser, which can reach nothing but that file."""

import os
import shutil
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

NAMES = ("chromium", "chromium-browser", "google-chrome")


@contextmanager
def chromium():
    program = os.environ.get("RLK_TEST_BROWSER") or next(filter(None, map(shutil.which, NAMES)), None)
    assert program, "install Chromium, or name it in RLK_TEST_BROWSER"
    with sync_playwright() as playwright:
        flags = ["--host-resolver-rules=MAP * ~NOTFOUND", "--disable-quic"]
        yield playwright.chromium.launch(executable_path=program, args=flags)


@contextmanager
def opened(browser, file, state="", width=1280, **options):
    """Yield the page, and then assert that it has had no error, asked for nothing and opened no dialog.

    `state` is what follows the # in its address.
    """
    page, trouble = browser.new_page(viewport={"width": width, "height": 720}, offline=True, **options), []
    page.on("pageerror", lambda error: trouble.append(error))
    page.on("console", lambda message: trouble.append(message.text))
    page.on("dialog", lambda dialog: (trouble.append(dialog.message), dialog.dismiss()))
    page.on("request", lambda request: request.url == file.as_uri() or trouble.append(request.url))
    page.goto(file.as_uri() + (state and f"#{state}"))
    yield page
    page.close()
    assert trouble == []
