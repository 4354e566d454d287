"""Recognise secrets in text, and mask them.

Run as a script, this masks its standard input line by line. It imports only the standard library, so that
every rank can start one for its log at no cost.
"""

import os
import re
import sys
from collections.abc import Mapping
from typing import Any

MASK = "[secret]"
# This variable lists, with commas, further variables that hold secrets.
NAMED = "RLK_SECRET_VARIABLES"
TOKEN = re.compile(
    r"\b(hf_[A-Za-z0-9]{30,}|sk-[\w-]{32,}|gh[pousr]_[A-Za-z0-9]{30,}|AKIA[A-Z0-9]{16})\b"
    r"|-----BEGIN [A-Z ]*PRIVATE KEY-----|://[^/\s:@{}$]*:[^/\s@{}$]{6,}@"
)
_VARIABLE = re.compile(
    r"(TOKEN|SECRET|PASSWORD|PASSWD|_PASS|CREDENTIALS?|APIKEY|_KEY)(_?\d+)?$", re.IGNORECASE
)
_SHORTEST, _SHORTEST_NAMED = 12, 6


def known_secrets() -> list[str]:
    """Return the secrets in the environment, longest first. Each line of a value counts by itself."""
    named = os.environ.get(NAMED, "").split(",")
    found = {
        line
        for name, value in os.environ.items()
        if name in named or (_VARIABLE.search(name) and not os.path.exists(value))  # noqa: PTH110
        for line in map(str.strip, value.splitlines())
        if len(line) >= (_SHORTEST_NAMED if name in named else _SHORTEST)
    }
    return sorted(found, key=lambda secret: (-len(secret), secret))


def mask_text(text: str, known: list[str]) -> str:
    """Return text with the `known` secrets, and whatever has the form of a token, masked."""
    for secret in known:
        text = text.replace(secret, MASK)
    return TOKEN.sub(MASK, text)


def masked(value: Any) -> Any:
    """Return a copy of a record with every secret masked, also in keys and in the text of other objects."""
    known = known_secrets()

    def visit(item: Any) -> Any:
        if isinstance(item, str):
            return mask_text(item, known)
        if item is None or isinstance(item, int | float):
            return item
        if isinstance(item, Mapping):
            return {visit(key): visit(each) for key, each in item.items()}
        if isinstance(item, list | tuple):
            return [each if type(each) is int else visit(each) for each in item]
        text = mask_text(str(item), known)
        return item if text == str(item) else text

    return visit(value)


if __name__ == "__main__":
    secrets = known_secrets()
    for raw in sys.stdin.buffer:
        try:
            os.write(1, os.fsencode(mask_text(os.fsdecode(raw), secrets)))
        except OSError:  # a full disk must not break the pipe, and with it the rank's next `print`
            continue
