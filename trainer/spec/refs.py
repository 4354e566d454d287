"""What a reference in a job points at: a path, code with its imports, a hub model or an adapter's base."""

import ast
import glob
import json
import os
import re
from pathlib import Path

from trainer.errors import InputError, suggest
from trainer.spec.fields import Argument, CodeRef, DataRef, ModelRef, Ref

ON_VOLUME = "volume:"
OF_RUN = "run:"
OF_STAGE = "stage:"
RUNS_FOLDER = Path("runs")

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?\Z")
ADAPTER_CONFIG = "adapter_config.json"


def split(ref: Ref) -> tuple[str, str]:
    """Return the part of a reference that names a file, and its suffix: `:name` for code, or else ""."""
    if isinstance(ref, CodeRef):
        source, colon, name = ref.rpartition(":")
        return source, colon + name
    return str(ref), ""


def local_path(ref: Ref) -> Path | None:
    """Return a located reference's file or folder, or None for a hub id, a module or a cluster's file."""
    path = Path(split(ref)[0])
    is_text = isinstance(ref, Argument) and not ref.is_input(path)
    return path if path.is_absolute() and not is_text else None


def is_python(ref: Ref) -> bool:
    """Return whether a local input is Python code, which goes with the modules that it imports."""
    return isinstance(ref, CodeRef) or (isinstance(ref, Argument) and ref.endswith(".py"))


def is_remote(ref: Ref) -> bool:
    """Return whether a reference names a cluster's volume or a cluster run."""
    return ref.startswith((ON_VOLUME, OF_RUN))


def locate(ref: Ref, folder: Path) -> str:
    """Make a reference's path absolute, after checking that it leads somewhere."""
    source, suffix = split(ref)
    if isinstance(ref, CodeRef):
        if not source or not suffix[1:].isidentifier():
            raise InputError(f"expected FILE.py:NAME or MODULE:NAME, got '{ref}'")
        if not source.endswith(".py"):
            return ref
    if source.startswith((ON_VOLUME, OF_STAGE)):
        return ref
    if source.startswith(OF_RUN):
        if not isinstance(ref, ModelRef):
            raise InputError(f"'{OF_RUN}' stands for a run's export, so only a model can be named that way")
        return _locate_export(ref, folder)
    path = Path(os.path.abspath(folder / os.path.expanduser(source)))  # noqa: PTH111  # pathlib's may raise
    if isinstance(ref, Argument) and not (ref.must_exist() or Argument.is_input(ref, path)):
        return ref
    if isinstance(ref, ModelRef) and not path.is_dir():
        if _HUB_ID.match(source):
            return ref
        raise InputError(f"'{source}' is neither a hub id nor a folder (looked for {path})")
    if isinstance(ref, DataRef) and exists(path):
        return str(path)
    if not path.exists() and (found := ref.elsewhere()):
        return str(found)
    if not path.exists():
        nearby = [entry.name for entry in path.parent.glob(f"*{path.suffix}")][:20]
        raise InputError(f"no such file: {path}" + (f"; {suggest(path.name, nearby)}" if nearby else ""))
    if isinstance(ref, CodeRef):
        _check_defines(path, suffix[1:])
    return f"{path}{suffix}"


def _locate_export(ref: Ref, folder: Path) -> str:
    name = ref.removeprefix(OF_RUN)
    for run in (folder / Path(name).expanduser(), RUNS_FOLDER / name):
        if (run / "export").is_dir():
            return os.path.abspath(run / "export")
        if (run / "job.yaml").is_file():
            raise InputError(f"the run in {run} has not finished, so it has no export yet")
    if "/" in name:
        raise InputError(f"no run directory at {folder / name}")
    return ref  # the name of a cluster run


def import_root(file: Path) -> Path:
    """Return the folder to put on `sys.path` for a file: its own, or the one that holds its top package."""
    folder = file.parent
    while (folder / "__init__.py").is_file() and folder != folder.parent:
        folder = folder.parent
    return folder


def code_files(file: Path) -> list[Path]:
    """Return the files of a module, of its package, and of the modules beside it that they import."""
    root = import_root(file)
    found: set[Path] = set()
    pending = [file.relative_to(root).parts[0].removesuffix(".py")]
    while pending:
        name = pending.pop()
        if (root / name / "__init__.py").is_file():
            files = files_under(root / name)
        elif (root / f"{name}.py").is_file():
            files = [root / f"{name}.py"]
        else:
            files = [path for path in files_under(root / name) if path.suffix == ".py"]
        for path in sorted(set(files) - found):
            found.add(path)
            pending += _imported_names(path) if path.suffix == ".py" else []
    return sorted(found)


def holder(path: Path) -> Path:
    """Return the folder that a file lies in, or that a pattern starts from."""
    return next((folder for folder in path.parents if folder.exists()), path.parent)


def exists(path: Path) -> bool:
    """Return whether a path exists, or is a pattern that matches a file."""
    return path.exists() or bool(files_under(path))


def files_under(path: Path) -> list[Path]:
    """Return a file itself, a pattern's files, or a folder's files without hidden ones and bytecode."""
    if path.is_file():
        return [path]
    if not path.exists() and re.search(r"[*?[]", str(path)):
        start = holder(path)
        if "**" in str(path):
            _walk(start)  # glob would go round a loop of links
        matches = glob.glob(str(path.relative_to(start)), root_dir=start, recursive=True)  # noqa: PTH207
        found = [start / match for match in matches if not (start / match).is_dir()]
    else:
        found = _walk(path) if path.is_dir() else []
    for file in found:
        if file.is_symlink() and not file.exists():
            raise InputError(f"{file}: is a broken link to {file.readlink()}")
    return sorted(file for file in found if file.is_file())


def _walk(folder: Path, above: tuple[Path, ...] = ()) -> list[Path]:
    """List all that a folder holds at any depth, following links. `above` has the real folders on the way."""
    if (real := folder.resolve()) in above:
        raise InputError(f"{folder}: leads back to {real}, so the links form a loop")
    try:
        entries = [entry for entry in folder.iterdir() if not entry.name.startswith(".")]
    except OSError as error:
        raise InputError(f"{folder}: cannot be read: {error.strerror}") from None
    found = []
    for entry in entries:
        if entry.name != "__pycache__":
            found += _walk(entry, (*above, real)) if entry.is_dir() else [entry]
    return found


def _syntax_tree(file: Path) -> ast.Module:
    try:
        return ast.parse(file.read_bytes(), str(file))
    except (SyntaxError, ValueError) as error:
        line, cause = getattr(error, "lineno", 1), getattr(error, "msg", error)
        raise InputError(f"{file}:{line}: not valid Python: {cause}") from None


def _imported_names(file: Path) -> list[str]:
    modules: list[str] = []
    for node in ast.walk(_syntax_tree(file)):
        if isinstance(node, ast.Import):
            modules += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.module and node.level == 0:
            modules.append(node.module)
    return [module.partition(".")[0] for module in modules]


def _check_defines(file: Path, name: str) -> None:
    names = set()
    for node in ast.walk(_syntax_tree(file)):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            names.add(node.name)
        elif isinstance(node, ast.alias):
            names.add(node.asname or node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
    if not names & {name, "*"}:
        raise InputError(f"{file} defines no '{name}'; {suggest(name, names)}")
    code_files(file)  # its imports must parse too


def is_adapter(folder: Path) -> bool:
    """Return whether a folder holds a peft adapter, and no model of its own."""
    has_weights = any(folder.glob("model*.safetensors")) or any(folder.glob("pytorch_model*.bin"))
    return (folder / ADAPTER_CONFIG).is_file() and not has_weights


def base_of(folder: Path) -> tuple[str, str]:
    """Return the hub id or the absolute path of an adapter's base model, and its revision."""
    file = folder / ADAPTER_CONFIG
    try:
        config = json.loads(file.read_bytes())
    except ValueError as error:
        raise InputError(f"{file}: not valid JSON: {error}") from None
    name = config.get("base_model_name_or_path") if isinstance(config, dict) else None
    if not name or not isinstance(name, str):
        raise InputError(f"{file}: the adapter names no base model; give it as model.base")
    # A relative path was meant from where the adapter was trained, which is usually a folder above it.
    start = next((above for above in folder.absolute().parents if (above / name).is_dir()), Path.cwd())
    try:
        return locate(ModelRef(name), start), config.get("revision") or "main"
    except InputError as error:
        raise InputError(f"{file}: the adapter's base model {error}; give it as model.base") from None
