"""Keep secrets out of what gets copied around: the job and its code go into locks and ConfigMaps."""

import os
import re

from trainer.errors import InputError
from trainer.spec import refs
from trainer.spec.fields import CodeRef, Ref, walk
from trainer.spec.job import Job
from trainer.spec.yaml_io import dotted

_TOKEN = re.compile(
    r"\b(hf_[A-Za-z0-9]{30,}|sk-[\w-]{32,}|gh[pousr]_[A-Za-z0-9]{30,}|AKIA[A-Z0-9]{16})\b"
    r"|-----BEGIN [A-Z ]*PRIVATE KEY-----|://[^/\s:@{}$]+:[^/\s@{}$]{6,}@"
)
_SECRET_VARIABLE = re.compile(r"(TOKEN|SECRET|PASSWORD|_KEY)$")
_LARGEST_SCANNED = 1_000_000
_REMEDY = "it would be copied into the lock and the manifest. Read it from an environment variable instead."


def _known() -> list[str]:
    values = (value for name, value in os.environ.items() if _SECRET_VARIABLE.search(name))
    return [value for value in values if len(value) >= 12 and not value.startswith("/")]


def redact(text: str) -> str:
    for secret in _known():
        text = text.replace(secret, "[secret]")
    return _TOKEN.sub("[secret]", text)


def refuse_secrets(job: Job) -> None:
    known = _known()

    def holds_one(text: str) -> bool:
        return bool(_TOKEN.search(text)) or any(secret in text for secret in known)

    for key, value in walk(job):
        if isinstance(value, str) and holds_one(value):
            raise InputError(f"{dotted(key)} holds what looks like a secret; {_REMEDY}")
        path = refs.local_path(value) if isinstance(value, Ref) else None
        if path is None or not (isinstance(value, CodeRef) or "files" in key):
            continue
        for file in refs.code_files(path) if isinstance(value, CodeRef) else refs.files_under(path):
            if file.stat().st_size <= _LARGEST_SCANNED:
                for number, line in enumerate(file.read_text(errors="replace").split("\n"), 1):
                    if holds_one(line):
                        raise InputError(f"{file}:{number}: this looks like a secret; {_REMEDY}")
