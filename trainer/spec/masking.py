"""Recognise secrets in text by their origin and by their form, and mask them.

Run as a script, this masks its standard input line by line. It imports nothing of rlk, so that every rank can
start one for its log at little cost.
"""

import functools
import os
import pkgutil
import re
import sys
from collections.abc import Mapping
from typing import Any

MASK = "[secret]"
# This variable lists, with commas, further variables that hold secrets.
NAMED = "RLK_SECRET_VARIABLES"
# A Secret that a pod takes whole, by `envFrom`, is also set under this prefix, which shows what came from it.
FROM_A_SECRET = "RLK_FROM_SECRET_"
# The variables that `secrets.withhold_tokens` has taken out of the environment.
WITHHELD: dict[str, str] = {}

_KEY = re.compile(
    rf"(TOKENS?|SECRETS?|CREDENTIALS?|APIKEY|_KEYS?|_PAT|_DSN|CONNECTION_STRING)(_?\d+)?$|^{FROM_A_SECRET}",
    re.I,
)
_PASSWORD = re.compile(r"(PASSWORD|PASSWD|PASSPHRASE|_PASS|_PWD)(_?\d+)?$", re.I)
# Megabytes of base64 would sooner or later spell a token by chance.
_INLINE_IMAGE = re.compile(
    r"(?:data:image/[\w.+-]+;base64,|iVBORw0KGgo|/9j/|UklGR|R0lGOD)[A-Za-z0-9+/]{64,}={0,2}"
)
_SHORTEST, _SHORTEST_PASSWORD, _SHORTEST_NAMED = 12, 8, 6

# The rules of detect-secrets that know a token by its own mark. Its others guess from the words nearby, or
# match what agents must read, such as a mock service's JWT.
_DETECTORS = (
    "azure_storage_key:AzureStorageKeyDetector",
    "discord:DiscordBotTokenDetector",
    "github_token:GitHubTokenDetector",
    "gitlab_token:GitLabTokenDetector",
    "pypi_token:PypiTokenDetector",
    "sendgrid:SendGridDetector",
    "slack:SlackDetector",
    "square_oauth:SquareOAuthDetector",
    "stripe:StripeDetector",
)
# It has no rule for these, or one that takes quadratic time, leaves the key in place, or matches DNA.
_FURTHER_FORMS = (
    r"A(?<!\wA)[KS]IA[A-Z0-9]{16}\b",
    r"hf_(?<!\whf_)[A-Za-z0-9]{30,}",
    r"sk-(?<!\wsk-)[\w-]{32,}",
    r"github_pat_\w{50,}",
    r"-----BEGIN [A-Z ]*PRIVATE KEY-----(?:(?:\s|\\n)*[A-Za-z0-9+/=]{16,})*",
    r"://[^/\s:@{}$]*:[^/\s@{}$]{6,}@",
)


def known_secrets() -> list[str]:
    """Return the secrets that this process was started with, longest first."""
    named = os.environ.get(NAMED, "").split(",")
    found = {
        secret
        for name, value in {**os.environ, **WITHHELD}.items()
        for secret in _secrets_in(name, value, name in named)
    }
    return sorted(found, key=lambda secret: (-len(secret), secret))


@functools.cache
def _secrets_in(name: str, value: str, is_named: bool) -> list[str]:
    """Return a variable's secrets: each line of its value, and each item of a list with commas."""
    is_password = bool(_PASSWORD.search(name))
    if not is_named and (not (is_password or _KEY.search(name)) or os.path.exists(value)):  # noqa: PTH110
        return []
    # A short password of letters alone, such as "postgres", would be found in ordinary text.
    shortest = _SHORTEST_PASSWORD if is_password and not value.isalpha() else _SHORTEST
    lines = [
        line
        for line in map(str.strip, value.splitlines())
        if len(line) >= (_SHORTEST_NAMED if is_named else shortest)
    ]
    items = (item.strip() for line in lines for item in line.split(","))
    return [*lines, *(item for item in items if len(item) >= _SHORTEST)]


@functools.cache
def _forms() -> list[re.Pattern[str]]:
    """Return the patterns of tokens. Each is searched apart, since `re` then skips quickly to its prefix."""
    detectors = (pkgutil.resolve_name(f"detect_secrets.plugins.{name}") for name in _DETECTORS)
    return [*(form for each in detectors for form in each.denylist), *map(re.compile, _FURTHER_FORMS)]


def has_a_token(text: str) -> bool:
    """Return whether some of the text has the form of a well-known token."""
    return any(form.search(text) for form in _forms())


def mask_text(text: str, known: list[str]) -> str:
    """Return text with the `known` secrets, and whatever has the form of a token, masked."""
    for secret in known:
        text = text.replace(secret, MASK)
    for form in _forms() if len(text) >= _SHORTEST_PASSWORD else ():
        text = form.sub(MASK, text)
    return text


def masked(value: Any) -> Any:
    """Return a copy of a record with every secret masked, also in keys and in the text of other objects."""
    known = known_secrets()

    def visit(item: Any) -> Any:
        if isinstance(item, str):
            return item if _INLINE_IMAGE.fullmatch(item) else mask_text(item, known)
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
