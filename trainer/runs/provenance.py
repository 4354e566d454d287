"""Facts about the code and the machine that a run came from."""

import functools
import os
import platform
import subprocess
import sys
from importlib import metadata
from pathlib import Path

from packaging.utils import canonicalize_name

from trainer import __version__, assets
from trainer.runs.lock import Origin
from trainer.spec.inputs import Inputs, hash_file, hash_json
from trainer.spec.yaml_io import dotted

# What a run computes can depend on these; a new release of a linter cannot change it.
_NUMERIC_PACKAGES = {"torch", "transformers", "tokenizers", "accelerate", "numpy", "safetensors", "jinja2"}


def git(*arguments: str, folder: Path | None = None) -> str | None:
    """Run a git command and return its output, or None if it fails or git is not installed."""
    try:
        done = subprocess.run(["git", *arguments], cwd=folder, capture_output=True, text=True, check=False)
    except OSError:
        return None
    return done.stdout.strip() if done.returncode == 0 else None


def checkout(folder: Path | None = None) -> Path | None:
    """Return the root of the git checkout around `folder` (by default the current one), if any."""
    root = git("rev-parse", "--show-toplevel", folder=folder)
    return Path(root) if root else None


def origin_of(inputs: Inputs) -> Origin:
    """Record the current git commit, and where each of a job's inputs lies."""
    root = checkout()
    sources = {}
    for key, item in inputs.by_key.items():
        path = item.path.parent.resolve() / item.path.name
        sources[dotted(key)] = str(path.relative_to(root) if root and path.is_relative_to(root) else path)
    if root is None:
        return Origin(sources=sources)
    dirty = bool(git("status", "--porcelain", "--untracked-files=no"))
    return Origin(git_commit=git("rev-parse", "HEAD"), git_dirty=dirty, sources=sources)


@functools.cache
def build() -> str:
    """Return rlk's version with a hash of its source, which tells two builds of one version apart."""
    sources = {
        path.relative_to(assets.PACKAGE).as_posix(): hash_file(path)
        for path in assets.PACKAGE.rglob("*.py")
        if "_assets" not in path.parts
    }
    return f"{__version__}+{hash_json(sources)[:12]}"


def software(also: set[str]) -> dict[str, str]:
    """Return the versions of Python, rlk, the numeric libraries, and the distributions in `also`."""
    wanted = _NUMERIC_PACKAGES | {canonicalize_name(name) for name in also}
    versions = {}
    for name in sorted(wanted):
        try:
            versions[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            continue
    return {"python": platform.python_version(), "rlk": build()} | versions


def processor() -> str:
    """Return the name and generation of this machine's CPU."""
    cpuinfo = Path("/proc/cpuinfo")
    if not cpuinfo.exists():
        return f"{sys.platform} {platform.machine()} {platform.processor()}"
    first = cpuinfo.read_text().partition("\n\n")[0].splitlines()
    facts = {name.strip(): value.strip() for name, _, value in (line.partition(":") for line in first)}
    # Virtual machines give one name to several generations, which the family and model tell apart.
    generation = "/".join(facts[name] for name in ("cpu family", "model", "CPU part") if name in facts)
    return f"{facts.get('model name', platform.machine())} ({generation})"


def share_of_cores(ranks: int) -> int:
    """Return how many cores each of this many ranks on one node may use."""
    return max(1, usable_cores() // ranks)


def usable_cores() -> int:
    """Return how many cores this process may use, given its affinity and its container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return max(1, min(cores, int(quota) // int(period)))
    except (OSError, ValueError):  # no container limit
        return cores
