"""The files that a sandboxed program may use, and the Landlock ruleset that holds it to them."""

import ctypes
import functools
import os
import sys
import sysconfig
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import trainer
from trainer.runs.directory import RunDirectory

# What the dynamic loader needs for extension modules, and what `zoneinfo` reads.
_SYSTEM = (
    "/lib",
    "/lib64",
    "/usr/lib",
    "/usr/lib64",
    "/usr/local/lib",
    "/etc/ld.so.cache",
    "/usr/share/zoneinfo",
)


@dataclass(frozen=True)
class View:
    """What a program sees of the interpreter and its packages."""

    packages: tuple[str, ...]  # the folders that it imports from, beside the standard library
    roots: tuple[Path, ...]  # it may list what is beneath these
    folders: tuple[Path, ...]  # it may read what is beneath these
    files: tuple[Path, ...]  # and it may read these


def view() -> View:
    """Return what a program that starts now may read."""
    return _view(tuple(sys.path))


def is_readable(path: str | Path) -> bool:
    """Say whether a sandboxed program can read a file, or all that is in a folder."""
    real, seen = Path(path).resolve(), view()
    return real in seen.files or any(map(real.is_relative_to, seen.folders))


def ruleset(scratch: Path) -> int:
    """Return the descriptor of a Landlock ruleset for a program with this scratch folder."""
    from landlock import FSAccess, Ruleset  # type: ignore[import-untyped]

    ctypes.set_errno(0)  # the library takes an earlier call's error number for its own
    rules, seen = Ruleset(), view()
    descriptor: int = rules._fd  # the library neither offers nor closes it
    special = FSAccess.MAKE_CHAR | FSAccess.MAKE_BLOCK | FSAccess.MAKE_SOCK | FSAccess.MAKE_FIFO
    try:
        rules.allow(*seen.roots, rules=FSAccess.READ_DIR)
        for path in (*seen.folders, *seen.files):
            try:
                rules.allow(path, rules=FSAccess.READ_FILE)
            except (FileNotFoundError, PermissionError):  # uninstalled since, or closed to this user anyway
                continue
        rules.allow(os.devnull, rules=FSAccess.READ_FILE | FSAccess.WRITE_FILE)
        rules.allow(scratch, rules=FSAccess.all() & ~(special | FSAccess.MAKE_SYM | FSAccess.EXECUTE))
    except BaseException:
        os.close(descriptor)
        raise
    return descriptor


@functools.lru_cache(maxsize=1)
def _view(search_path: tuple[str, ...]) -> View:
    packages = tuple(dict.fromkeys(str(Path(each).resolve()) for each in search_path if _has_packages(each)))
    base = {"base": sys.base_prefix, "platbase": sys.base_exec_prefix}
    interpreter = [sysconfig.get_path(name, vars=base) for name in ("stdlib", "platstdlib")]
    libraries = Path(sys.base_prefix, "lib")  # conda keeps its shared libraries here
    wanted = {Path(each).resolve() for each in (*_SYSTEM, *interpreter, str(libraries), *packages)}
    roots = sorted(each for each in wanted if os.path.exists(each))  # noqa: PTH110 (`Path.exists` may raise)
    # An installed rlk, even an editable one, has its templates' tests in it.
    own = [Path(trainer.__file__).parent, *(Path(each, trainer.__name__) for each in packages)]
    hidden = [each.resolve() for each in (*own, Path(tempfile.gettempdir()), Path.cwd()) if each.exists()]
    allowed = sorted({path for root in roots for path in _without(root, hidden)})
    return View(
        packages,
        tuple(filter(Path.is_dir, roots)),
        tuple(filter(Path.is_dir, allowed)),
        tuple(filter(Path.is_file, allowed)),
    )


def _has_packages(entry: str) -> bool:
    """Say whether an entry of `sys.path` is a folder that pip installs into.

    The other entries are the job's folder, the working directory and the checkouts of editable installs.
    """
    folder = Path(entry)
    if folder.name in ("site-packages", "dist-packages"):
        return True
    run = RunDirectory(folder.parent)
    return folder == run.packages and run.lock.is_file()  # the job's `requirements`


def _without(root: Path, hidden: Sequence[Path]) -> Iterator[Path]:
    """Yield paths that cover a folder except for what is hidden in it, since Landlock can only allow."""
    inside = [each for each in hidden if root in each.parents]
    if not inside:
        yield root
        return
    for child in root.iterdir():
        if child not in inside and not child.is_symlink():  # a rule for a link would allow its target
            yield from _without(child, inside)
