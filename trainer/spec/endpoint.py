"""Settings that say how to reach a service: its URL, and the environment variable that holds its key."""

import os
import re
from typing import Annotated
from urllib.parse import parse_qs, urlsplit

from pydantic import AfterValidator

from trainer.errors import InputError
from trainer.spec.masking import NAMED, WITHHELD

_CREDENTIAL = re.compile(r"(key|token|secret|password|signature|\bsig)$", re.I)


def _checked_url(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0 or " " in url:
        raise ValueError("should be a URL that starts with http:// or https://")
    if "@" in parts.netloc or any(map(_CREDENTIAL.search, parse_qs(parts.query))):
        raise ValueError(
            "holds a credential, which would be copied into the lock; put it into an environment variable, "
            "and name that as `api_key_env`"
        )
    return url


def _checked_variable(name: str) -> str:
    # Small letters are refused, since they are the sign of a key that was pasted here.
    if not re.fullmatch(r"[A-Z_][A-Z0-9_]*", name):
        raise ValueError("should be the name of an environment variable, in capitals, and not the key itself")
    return name


Url = Annotated[str, AfterValidator(_checked_url)]
Variable = Annotated[str, AfterValidator(_checked_variable)]


def bearer_header(variable: str | None, service: str) -> dict[str, str]:
    """Return the header that sends a variable's key, if one is named. From now on that key is masked."""
    if variable is None:
        return {}
    key = os.environ.get(variable, "").strip()
    if variable in WITHHELD:
        raise InputError(f"{service} needs {variable}, which is rlk's own; add it to `share_tokens`")
    if not key:
        raise InputError(f"{service} needs its key in the environment variable {variable}, which is not set")
    if not (key.isascii() and key.isprintable()):  # an HTTP client would quote it in its error
        raise InputError(f"the key of {service} in {variable} has a line break, or a character beyond ASCII")
    named = filter(None, [*os.environ.get(NAMED, "").split(","), variable])
    os.environ[NAMED] = ",".join(dict.fromkeys(named))
    return {"Authorization": f"Bearer {key}"}
