"""Keep secrets from users' code, and out of the job and its files, which go into locks and ConfigMaps."""

import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from trainer.errors import InputError
from trainer.spec import inputs, refs
from trainer.spec.fields import Argument, CodeRef, Ref, Section, walk
from trainer.spec.masking import FROM_A_SECRET, WITHHELD, has_a_token, known_secrets, mask_text
from trainer.spec.yaml_io import dotted

_LARGEST_SCANNED = 1_000_000
_COPIED = "it would be copied into the lock and the manifest."
_REMEDY = f"{_COPIED} Read it from an environment variable instead."
# The variables that hold rlk's own tokens. The hub's library reads its token under an older name too.
_TOKENS = {"HF_TOKEN": "HF_TOKEN", "HUGGING_FACE_HUB_TOKEN": "HF_TOKEN", "WANDB_API_KEY": "WANDB_API_KEY"}


@contextmanager
def withhold_tokens(shared: Collection[str]) -> Iterator[None]:
    """Take rlk's own tokens out of the environment, but for the `shared` ones. They are still masked."""
    names = [name for name in os.environ if name.startswith(FROM_A_SECRET)]
    names += [name for name, token in _TOKENS.items() if name in os.environ and token not in shared]
    WITHHELD.update({name: os.environ.pop(name) for name in names})
    try:
        yield
    finally:
        os.environ.update({name: WITHHELD.pop(name) for name in names})


def redact(text: str) -> str:
    """Return text with the environment's secrets, and whatever has the form of a token, masked."""
    return mask_text(text, known_secrets())


def refuse_secrets(job: Section) -> None:
    """Raise `InputError` if a setting, or a file that travels with the settings, holds a secret."""
    known = known_secrets()

    def holds_one(text: str, *, by_form: bool = True) -> bool:
        return any(secret in text for secret in known) or (by_form and has_a_token(text))

    for key, value in walk(job):
        if isinstance(value, str) and holds_one(value):
            raise InputError(f"{dotted(key)} holds what looks like a secret; {_REMEDY}")
        if not isinstance(value, Ref) or not (path := refs.local_path(value)):
            continue
        # Data may well hold made-up tokens, so only the environment's own secrets count there.
        is_code = isinstance(value, CodeRef | Argument) or "files" in key
        for file in _scanned(value, path, is_code) if is_code or known else ():
            # Without its zeros, the ASCII of a UTF-16 file reads as it does in any other.
            text = file.read_bytes().replace(b"\0", b"").decode(errors="replace")
            for number, line in enumerate(text.split("\n") if holds_one(text, by_form=is_code) else (), 1):
                if holds_one(line, by_form=is_code):
                    remedy = _REMEDY if is_code else f"{_COPIED} Remove it from the file."
                    raise InputError(f"{file}:{number}: this looks like a secret; {remedy}")


def _scanned(ref: Ref, path: Path, is_code: bool) -> list[Path]:
    """Return the files of an input that may be copied. Large data stays where it is."""
    if isinstance(ref, CodeRef):
        found = refs.code_files(path)
    else:
        found = [*refs.files_under(path), *ref.companions(path)]
    sizes = {file: file.stat().st_size for file in found if file.is_file()}
    if not is_code and (len(sizes) > inputs.SMALL_FILES or sum(sizes.values()) > inputs.SMALL_BYTES):
        return []
    return [file for file, size in sizes.items() if size <= _LARGEST_SCANNED]
