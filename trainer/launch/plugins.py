"""Get the plug-ins that a job's methods come from into a pod, which needs them to read the job."""

import atexit
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from trainer import methods
from trainer.errors import InputError
from trainer.launch.prepare import install_requirements
from trainer.runs.directory import RunDirectory
from trainer.spec.job import Job


def used_by(job: Job) -> dict[str, str]:
    """Return the `distribution==version` of each of a job's methods that comes from a plug-in."""
    return {stage.method: pin for stage in job.stages() if (pin := methods.plugin_of(stage.method))}


def expected_in_the_image(job: Job) -> list[str]:
    """Return a warning for each plug-in that the job uses and does not list under `requirements`."""
    wanted = [requirement for stage in job.stages() for requirement in stage.requirements]
    return [
        f"the method '{method}' comes from {pin}, which the image must have. "
        f"Otherwise add `requirements: [{pin}]` to the job, and the pod installs it."
        for method, pin in used_by(job).items()
        if not _is_among(pin, wanted)
    ]


def provide(
    used: Mapping[str, str],
    wanted: Sequence[str],
    pinned: list[str] | None,
    run: RunDirectory | None,
    say: Callable[[str], None],
) -> list[str] | None:
    """Make the plug-ins `used` importable in this process, from the requirements `wanted` if need be.

    Returns the requirements' exact versions: `pinned`, or what was resolved here. Nothing is written into
    `run`, since the job is not yet known to be that run's.
    """

    def missing() -> dict[str, str]:
        return {method: pin for method, pin in used.items() if method not in methods.SCHEMAS}

    if (
        used and run and run.packages.is_dir()
    ):  # an earlier start installed them, and the ranks will use those
        sys.path.insert(0, str(run.packages))
    if any(_is_among(pin, wanted) for pin in missing().values()):
        scratch = RunDirectory(Path(tempfile.mkdtemp(prefix="rlk-plugins-")))
        atexit.register(shutil.rmtree, scratch.path, ignore_errors=True)
        pinned = install_requirements(scratch, wanted, pinned)
        sys.path.insert(0, str(scratch.packages))
    for method, pin in missing().items():
        raise InputError(
            f"the method '{method}' comes from {pin}, which the image lacks. "
            f"Add `requirements: [{pin}]` to the job, or use an image that has it."
        )
    for method, pin in used.items():
        if (found := methods.plugin_of(method)) != pin:
            say(f"warning: the job was checked with {pin}, but the pod has {found}")
    return pinned


def _is_among(pin: str, wanted: Iterable[str]) -> bool:
    names = {canonicalize_name(Requirement(each).name) for each in wanted}
    return canonicalize_name(pin.partition("==")[0]) in names
