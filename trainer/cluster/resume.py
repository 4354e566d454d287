"""Plan a run again from its own ConfigMap, so that resuming needs none of the submitter's files."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from operator import attrgetter
from pathlib import Path

from trainer import methods
from trainer.cluster import settings
from trainer.cluster.plan import RunPlan, Topology
from trainer.cluster.run import ClusterRun
from trainer.errors import InputError
from trainer.launch.prepare import Launch
from trainer.runs import changes
from trainer.spec import loading, secrets
from trainer.spec.inputs import Inputs


def plan_again(
    run: ClusterRun,
    scratch: Path,
    overrides: Sequence[str],
    gpus: int | None,
    nodes: int | None,
    image: str | None,
    *,
    has_servers: bool = True,
    say: Callable[[str], None] = lambda text: None,
) -> RunPlan:
    """Plan the resumption of a run, refusing overrides that would make it a different job.

    The job's small files are unpacked into `scratch`, which must last until the plan is submitted. `say` is
    told whether the result will stay the same.
    """
    stored = run.submission
    if stored is None or not stored.identity:
        raise InputError(
            f"rlk has no record of how {run.name} was submitted; submit its job with --name {run.name}"
        )
    file = run.unpack(scratch)
    before, job = (loading.load(file, given, methods.SCHEMAS) for given in ((), overrides))
    secrets.refuse_secrets(job)
    # The pod has the last word, but most refusals need not wait for a GPU.
    differences = changes.between(
        *(changes.identity(each.to_dict(), Inputs(each).hashes()) for each in (before, job))
    )
    changeable = job.changeable()
    if refused := [str(change) for change in differences if not change.effect(changeable)]:
        raise InputError(
            "a resumed run must keep these settings; submit a new one to change them:\n  "
            + "\n  ".join(refused)
            + "\nOn a shared volume, the new one can go on from a checkpoint of this one, with --set "
            f"train.from_checkpoint=volume:runs/{run.name}/checkpoints/step-NNNNNN"
        )
    cluster = settings.restore(stored.cluster, job, image=image)
    if gpus is None:
        gpus, nodes = stored.gpus, nodes or stored.nodes
    shape = Topology.of(gpus, nodes, cluster.gpus_per_node)
    kept = _sizes_to_keep(run)
    origin = stored.origin.model_copy(update={"sizes": kept})
    plan = RunPlan.of(
        Launch(job, origin, stored.pins), cluster, shape, run.name, run.name, has_servers=has_servers
    )
    earlier = replace(plan, shape=Topology(stored.gpus, stored.nodes), settings=run.settings)
    rounding = [each.name for each in differences if each.effect(changeable) in ("rounding", "settled")]
    if rounding := [name for name in rounding if not (job.train.exact and name.endswith("train.shard_size"))]:
        say(f"{', '.join(rounding)} may change the result in its rounding")
    if earlier.world_size != plan.world_size and not (rounding and job.train.exact):
        say(changes.other_rank_count(earlier.world_size, plan.world_size, exact=job.train.exact))
    if not differences and (shape.gpus, shape.nodes) == (stored.gpus, stored.nodes):
        plan.keep_sizes(kept)
        if image is None:
            plan.submission.identity = stored.identity
            plan.submission.origin = origin.model_copy(update={"sizes": plan.submission.origin.sizes})
    return plan


def _sizes_to_keep(run: ClusterRun) -> dict[str, str | int]:
    """Return the sizes that were chosen for a run, and not those that its settings spelt out."""
    assert run.submission
    requested = run.configs[-1]["metadata"].get("annotations", {}).get("rlk/memory-request")
    sizes = run.submission.origin.sizes or ({"memory": requested} if requested else {})
    return {key: value for key, value in sizes.items() if attrgetter(key)(run.settings) == "auto"}
