"""Run one of rlk's commands on a cluster run's directory, in a pod of its own that is like the trainer's."""

import tempfile
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path

from trainer.cluster import backends, preflight
from trainer.cluster.kube import helm, kueue
from trainer.cluster.kube.volume import Transfer, is_beside_another, pod_manifest, volume_through
from trainer.cluster.run import ClusterRun
from trainer.cluster.submit import plan_again
from trainer.errors import InputError
from trainer.runs.files import PARTIAL
from trainer.spec import masking
from trainer.spec.cluster import Manifest
from trainer.spec.fields import DataRef
from trainer.spec.inputs import Input


def run_remotely(
    run: ClusterRun,
    command: str,
    words: Sequence[str],
    show: Callable[[str, str], None],
    transfer: Transfer,
    gpus: int | None = None,
    data: Path | None = None,
    out: Path | None = None,
    typed: str = "",
) -> int:
    """Run `rlk COMMAND` in a pod beside the run, which may still be training, and return its exit code.

    `show` gets the name of a stream and a line of it. The local file `data` is uploaded as the command's
    `--data`, what it writes to `--out` is fetched into `out`, and `typed` is its standard input.
    """
    if data and not data.exists():
        raise InputError(f"--data: no such file: {data}")
    pod, scratch = _manifest(run, gpus), run.folder / f".command-{uuid.uuid4().hex[:8]}{PARTIAL}"
    given = [f"--data={scratch / 'in' / data.name}"] if data else []
    given += [f"--out={scratch / 'out'}"] if out else []
    with volume_through(run.api, pod, run.say) as volume:
        if not volume.exists(run.folder / "run.lock.json"):
            raise InputError(f"{run.name} has written nothing yet")
        try:
            if data:
                item = Input.of(DataRef(data), data.absolute())
                with transfer(f"uploading {data}", item.size) as advance:
                    volume.upload(item, scratch / "in", advance)
            code = volume.run_rlk(
                run.folder,
                [command, str(run.folder), *given, *words],
                typed,
                lambda stream, line: show(stream, line.replace(str(scratch / "out"), str(out))),
            )
            if out and not code and (size := volume.size(scratch / "out", [])):
                with transfer(f"fetching from {run.name}", size) as advance:
                    volume.download(scratch / "out", out, [], advance)
        finally:
            volume.remove(scratch)
    return code


def _manifest(run: ClusterRun, gpus: int | None) -> Manifest:
    """Return a pod with the trainer's image, variables, secrets and volumes, which waits for commands."""
    gpus = min(1, run.submission.gpus if run.submission else 0) if gpus is None else gpus
    with tempfile.TemporaryDirectory() as scratch:
        plan = preflight.with_other_runs(
            run.api, plan_again(run, Path(scratch), (), gpus, 1, None, has_servers=False), run.say
        )
        rendered = {each["kind"]: each for each in helm.manifests(run.name, plan.values())}
    spec = backends.named(plan.settings.backend).pod_template(rendered)["spec"]
    pod = pod_manifest(run.api, run.name, run.settings, run.say, for_gpus=False)
    waiting, trainer = pod["spec"]["containers"][0], spec["containers"][0]
    variables = [each for each in trainer["env"] if not each["name"].startswith(("PET_", masking.NAMED))]
    secrets = ",".join([*run.settings.secrets, run.settings.env.get(masking.NAMED, "")])
    waiting["env"] = [*variables, {"name": masking.NAMED, "value": secrets}]
    waiting["resources"] = trainer["resources"]
    # The run directory has the job. The ConfigMap of this plan was never created.
    waiting["volumeMounts"] = [each for each in trainer["volumeMounts"] if each["name"] != "job"]
    pod["spec"]["volumes"] = [each for each in spec["volumes"] if each["name"] != "job"]
    pod["spec"] |= {name: spec[name] for name in ("priorityClassName", "runtimeClassName") if name in spec}
    if gpus and is_beside_another(pod):
        run.say("the run's disk ties this pod to its node; if no GPU is free there, use --gpus 0")
    elif gpus:  # it must go where the run's GPUs are
        pod["spec"] |= {name: spec[name] for name in ("nodeSelector", "affinity") if name in spec}
    if gpus:  # volume.queue is for pods without GPUs
        pod["metadata"]["labels"].pop(kueue.QUEUE_LABEL, None)
    if gpus and run.settings.queue:
        pod["metadata"]["labels"][kueue.QUEUE_LABEL] = run.settings.queue
    return pod
