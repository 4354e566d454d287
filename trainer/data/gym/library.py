"""Load one of reasoning-gym's generators with a user's settings.

This runs in a worker process, which may be a sandbox, and so imports next to nothing of rlk.
"""

import dataclasses
import functools
import importlib
import importlib.util
import re
import sys
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trainer.errors import InputError, first_line, suggest

# The library's own default size. Some generators make all their items at once, and others limit the size.
CHUNK = 500
REFUSED = {
    "codeio": "makes its questions by running programs that a model wrote, outside of any sandbox",
    "composite": "mixes other generators; give each of them a source in `data.mix`",
}


def generator(name: str, settings: Mapping[str, Any], seed: int) -> Any:
    """Return `CHUNK` items as the library's data set, or raise `InputError` for a bad name or setting."""
    if name in REFUSED:
        raise InputError(f"rlk does not take this generator, which {REFUSED[name]}")
    if name not in (modules := generator_modules()):
        raise InputError(f"no such generator; {suggest(name, modules.keys() - REFUSED.keys())}")
    _import_alone(modules[name])
    dataset_class, config_class = sys.modules["reasoning_gym.factory"].DATASETS[name]
    values = {key: _converted(config_class, key, value) for key, value in settings.items()}
    try:
        config = config_class(**values, seed=seed, size=CHUNK)
        if hasattr(config, "validate"):
            config.validate()
        return dataset_class(config=config)
    except Exception as error:  # most are assertions
        cause = first_line(error).removeprefix("AssertionError: ") or "an assertion fails"
        raise InputError(f"the generator refuses its settings: {cause}") from None


@functools.cache
def generator_modules() -> dict[str, str]:
    """Return the module of each generator by the generator's name, without importing any of them."""
    spec = importlib.util.find_spec("reasoning_gym")
    assert spec is not None and spec.origin is not None
    root = Path(spec.origin).parent
    return {
        found[1]: ".".join(file.relative_to(root.parent).with_suffix("").parts)
        for file in sorted(root.rglob("*.py"))
        if (
            found := re.search(
                r'^(?:DATASET_NAME = |register_dataset\()"(\w+)"', file.read_text("utf-8"), re.M
            )
        )
    }


def _import_alone(module: str) -> None:
    """Import a module without running its packages' `__init__`.

    Those import every generator, and with them sympy and matplotlib. That takes over a second, and
    matplotlib starts programs to list the fonts, which a sandbox forbids.
    """
    parts = module.split(".")
    for package in (".".join(parts[:length]) for length in range(1, len(parts))):
        if package not in sys.modules:
            spec = importlib.util.find_spec(package)
            assert spec is not None
            sys.modules[package] = importlib.util.module_from_spec(spec)
    importlib.import_module("reasoning_gym.coaching")  # an import cycle with `factory` works only from here
    importlib.import_module(module)


def _converted(config_class: type, key: str, value: Any) -> Any:
    """Return a setting in the type that the generator declares, such as a tuple, a date or an enum."""
    from pydantic import ConfigDict, TypeAdapter, ValidationError

    known = {field.name for field in dataclasses.fields(config_class) if field.init} - {"seed", "size"}
    if key not in known:
        raise InputError(f"no setting '{key}'; {suggest(key, known)}")
    hint: Any = typing.get_type_hints(config_class)[key]
    hint = tuple[str, ...] if hint == tuple[str] else hint  # the library means any length
    try:  # in a list, since pydantic takes no config for a dataclass itself
        return TypeAdapter(list[hint], config=ConfigDict(extra="forbid")).validate_python([value])[0]
    except ValidationError as error:
        cause = error.errors()[0]["msg"].removeprefix("Input ")
        raise InputError(f"the setting '{key}' is {value!r:.60}: {cause}") from None
