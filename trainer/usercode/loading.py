"""Import what a `CodeRef` names. Only the training process does this; checking a job never does."""

import hashlib
import importlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from trainer.errors import InputError
from trainer.spec import refs
from trainer.spec.fields import CodeRef

# The plain names that users' files have been given too, so that a file beside one imports the same module.
_aliases: set[str] = set()


def load(ref: CodeRef) -> Any:
    source, _, name = ref.rpartition(":")
    file = refs.local_path(ref)
    try:
        module = _import_file(file) if file else importlib.import_module(source)
    except ModuleNotFoundError as error:
        raise InputError(
            f"{source}: {error}. Name the package that provides it under `requirements:` in the job."
        ) from error
    if not hasattr(module, name):
        raise InputError(f"{source} defines no '{name}'")
    return getattr(module, name)


def _import_file(file: Path) -> ModuleType:
    root = refs.import_root(file)
    sys.dont_write_bytecode = True  # the file may be in a run directory
    if str(root) not in sys.path:
        sys.path.insert(0, str(root))
    if root != file.parent:
        parts = file.relative_to(root).with_suffix("").parts
        return importlib.import_module(".".join(parts).removesuffix(".__init__"))
    # A private name, since a user's `random.py` or second `rewards.py` would find another module loaded.
    name = f"{file.stem}_{hashlib.sha256(bytes(file)).hexdigest()[:8]}"
    present = None if file.stem in _aliases else sys.modules.get(file.stem)
    if getattr(present, "__file__", None) == str(file):  # a file beside it has imported it already
        return sys.modules[file.stem]
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, file)
        assert spec is not None and spec.loader is not None
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        if file.stem in _aliases or (present is None and _is_found_as(file.stem, file)):
            _aliases.add(file.stem)
            sys.modules[file.stem] = module
        spec.loader.exec_module(module)
    return sys.modules[name]


def _is_found_as(name: str, file: Path) -> bool:
    """Return whether `import name` would load this very file."""
    spec = importlib.util.find_spec(name) if name.isidentifier() else None
    return spec is not None and spec.origin == str(file)
