"""Open a page in a real browser, which can reach nothing but that file."""

import os
import shutil
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

NAMES = ("chromium", "chromium-browser", "google-chrome")


@contextmanager
def chromium():
    """Yield a tab that is offline. Tests share it, since a new one costs more than most of them do."""
    program = os.environ.get("RLK_TEST_BROWSER") or next(filter(None, map(shutil.which, NAMES)), None)
    assert program, "install Chromium, or name it in RLK_TEST_BROWSER"
    with sync_playwright() as playwright:
        flags = ["--host-resolver-rules=MAP * ~NOTFOUND", "--disable-quic", "--disable-gpu"]
        yield playwright.chromium.launch(executable_path=program, args=flags).new_page(offline=True)


@contextmanager
def opened(page, file, state="", width=1280):
    """Load a file, and afterwards assert that it has had no error, asked for nothing and opened no dialog.

    `state` is what follows the # in its address.
    """
    trouble = []
    listeners = {
        "pageerror": lambda error: trouble.append(error),
        "console": lambda message: trouble.append(message.text),
        "dialog": lambda dialog: (trouble.append(dialog.message), dialog.dismiss()),
        "request": lambda request: request.url == file.as_uri() or trouble.append(request.url),
    }
    page.goto("about:blank")
    page.set_viewport_size({"width": width, "height": 720})
    page.mouse.move(0, 0)
    for event, listener in listeners.items():
        page.on(event, listener)
    try:
        page.goto(file.as_uri() + (state and f"#{state}"))
        yield page
    finally:
        for event, listener in listeners.items():
            page.remove_listener(event, listener)
    assert trouble == []
