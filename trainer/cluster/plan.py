"""Turn a job and cluster settings into all that a submit will create, without asking a cluster."""

import base64
import math
import re
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from operator import attrgetter
from pathlib import Path
from typing import Any

from trainer.cluster import backends, image
from trainer.cluster.kube import helm
from trainer.cluster.sizes import JobSizes
from trainer.errors import InputError
from trainer.launch import plugins
from trainer.launch.machines import USUAL_GPU_GIB, Machines, as_it_was_served, separate_servers
from trainer.launch.prepare import Launch
from trainer.launch.replay import journals_as_an_input
from trainer.launch.submission import Submission
from trainer.runs import changes, provenance
from trainer.spec import refs, yaml_io
from trainer.spec.cluster import ClusterSettings, Servers
from trainer.spec.fields import Ref, map_refs, walk
from trainer.spec.inputs import Input, Inputs, hash_json
from trainer.spec.job import Job
from trainer.spec.secrets import refuse_secrets

# Helm's limit. It also leaves room for the "-worker-99" that the operator adds to name a Service.
LONGEST_NAME = 53

# What a pod requests at least. The smallest cloud machines have 4 CPUs for a GPU.
_CPUS_PER_GPU = 3


@dataclass(frozen=True)
class Topology:
    """How many GPUs a run has in all, and over how many nodes they are spread evenly."""

    gpus: int
    nodes: int

    @classmethod
    def of(cls, gpus: int, nodes: int | None, per_node: int) -> "Topology":
        """Check `--gpus` and `--nodes`. Without `nodes`, use as few nodes of `per_node` GPUs as fit."""
        if nodes and gpus % nodes:
            raise InputError(f"--gpus {gpus} does not divide over {nodes} nodes; {_nearest(gpus, nodes)}")
        if not nodes and gpus > per_node and gpus % per_node:
            raise InputError(
                f"--gpus {gpus} does not fill nodes of {per_node} GPUs; {_nearest(gpus, per_node)}, "
                "or give --nodes. The setting gpus_per_node says how many a node has."
            )
        return cls(gpus, nodes or max(1, gpus // per_node))

    @property
    def gpus_per_node(self) -> int:
        """The number of GPUs that each pod asks for."""
        return self.gpus // self.nodes


def _nearest(gpus: int, unit: int) -> str:
    below = gpus // unit * unit
    return "use " + " or ".join(str(count) for count in (below, below + unit) if count)


@dataclass(frozen=True)
class RunPlan:
    """Everything that submitting one run will create or upload, worked out without a cluster."""

    name: str
    job: Job  # as the pods will read it
    local_job: Job  # with the paths of this machine
    shape: Topology
    settings: ClusterSettings
    submission: Submission
    files: dict[str, Path]
    uploads: dict[str, Input]  # by their folder on the volume
    submission_id: str = ""  # new for each submit or resume
    has_servers: bool = True  # False for a pod that only uses what the run has trained

    @classmethod
    def of(
        cls,
        launch: Launch,
        settings: ClusterSettings,
        shape: Topology,
        name: str | None,
        stem: str,
        *,
        has_servers: bool = True,
    ) -> "RunPlan":
        """Plan a run of a job.

        Without a `name`, the run is called `stem` and a hash, so that a repeated submit finds the same run.
        """
        refuse_secrets(launch.job)
        refuse_secrets(settings)  # those of rlk.yaml are not in the job
        inputs = Inputs(launch.job)
        origin, uploads = launch.origin.model_copy(deep=True), {}
        origin.image, origin.image_digest = image.resolve(settings.image)
        settings = settings.model_copy(update={"image": origin.image})

        def for_the_pod(key: yaml_io.Key, ref: Ref) -> str:
            item = inputs.by_key.get(key)
            if refs.is_remote(ref):
                origin.sources.setdefault(yaml_io.dotted(key), refs.split(ref)[0])
            if item is None or item in inputs.small:
                return ref
            inside = item.path.relative_to(item.root).as_posix()
            folder = f"uploads/{item.sha256}/{hash_json(inside)[:8]}"
            uploads[folder] = item
            return f"{refs.ON_VOLUME}{folder}/{inside}{refs.split(ref)[1]}"

        job = map_refs(inputs.portable(launch.job), for_the_pod)
        what = changes.identity(launch.job.to_dict(), inputs.hashes())
        replay = launch.replay
        identity = hash_json(
            [what, shape.gpus, shape.nodes, origin.image, *(replay.journals if replay else ())]
        )
        if replay and not replay.source.startswith((refs.OF_RUN, refs.ON_VOLUME)):
            journals = journals_as_an_input(replay, launch.job)
            uploads[folder := f"uploads/{journals.sha256}/journals"] = journals
            replay = replay.model_copy(update={"source": refs.ON_VOLUME + folder})
        files = inputs.small_files()
        submission = Submission(
            cli=provenance.build(),
            origin=origin,
            pins=launch.pins,
            plugins=plugins.used_by(launch.job),
            replay=replay,
            identity=identity,
            gpus=shape.gpus,
            nodes=shape.nodes,
            files=list(files),
            cluster=settings.model_dump(mode="json", exclude_defaults=True),
        )
        name = name if name is not None else f"{label(stem)[:40].rstrip('-')}-{identity[:6]}"
        plan = cls(
            _checked(name, shape, settings), job, launch.job, shape, settings, submission, files, uploads
        )
        plan = replace(plan, has_servers=has_servers)
        sizes = JobSizes.of(launch.job, plan.machines(settings.gpu_memory_gib or USUAL_GPU_GIB))
        origin.sizes = {key: each.value for key, each in sizes.cluster_choices(settings).items()}
        if not sizes.stages:  # a model on the volume cannot be read here, but its run knows what it had
            plan.keep_sizes(launch.origin.sizes)
        return plan

    def keep_sizes(self, earlier: Mapping[str, str | int]) -> None:
        """Keep an earlier submit's pod memory, claim size and grace period, where the settings say `auto`."""
        sizes = self.submission.origin.sizes
        sizes |= {k: v for k, v in earlier.items() if k in sizes and attrgetter(k)(self.settings) == "auto"}

    def machines(self, gpu_gib: float) -> Machines:
        """Return the nodes of this run, if each of their GPUs has so much memory."""
        return Machines(
            self.shape.nodes, self.procs_per_node, gpu_gib if self.shape.gpus else None, self.servers
        )

    @cached_property
    def servers(self) -> Servers:
        """The vLLM servers that are sidecars of each pod. Colocated ones are started by the ranks."""
        job, shape = as_it_was_served(self.local_job, self.submission.pins), self.shape
        gib = self.settings.gpu_memory_gib or USUAL_GPU_GIB
        return separate_servers(job, shape.nodes, shape.gpus_per_node, gib) if self.has_servers else Servers()

    @property
    def trainer_gpus(self) -> int:
        """The GPUs of a pod that its servers leave to the trainer's container."""
        return self.shape.gpus_per_node - self.servers.gpus

    @property
    def server_requests(self) -> dict[str, str]:
        """The `cpu` and `memory` that each server requests."""
        gpus, asked = self.servers.gpus_each, self.settings.vllm
        return {
            "cpu": asked.cpu or str(_CPUS_PER_GPU * gpus or 1),
            "memory": asked.memory or f"{16 * gpus or 4}Gi",
        }

    @property
    def procs_per_node(self) -> int:
        """The number of ranks in each pod: by default one for each GPU, and at least 1."""
        return self.settings.procs_per_node or self.trainer_gpus or 1

    @property
    def world_size(self) -> int:
        """The number of ranks in all pods."""
        return self.procs_per_node * self.shape.nodes

    @property
    def requests(self) -> dict[str, str]:
        """The `cpu` and `memory` that each trainer requests: as set, or else by its GPUs and its model."""
        return {
            "cpu": self.settings.cpu or str(max(1, _CPUS_PER_GPU * self.trainer_gpus)),
            "memory": str(self.submission.origin.sizes["memory"]),
        }

    def runs_needed(self) -> list[str]:
        """Return the names of the cluster runs whose exports the job starts from, or that it replays."""
        named = [value for _, value in walk(self.job) if isinstance(value, Ref)]
        sources = [*named, *([self.submission.replay.source] if self.submission.replay else [])]
        return sorted({each.removeprefix(refs.OF_RUN) for each in sources if each.startswith(refs.OF_RUN)})

    def values(self) -> dict[str, Any]:
        """Return the Helm values that render this run."""
        values = self._values()
        if not self.settings.pod:
            return values
        # Merged here, since Helm would retype the user's text and numbers on the way through a mapping.
        rendered = {manifest["kind"]: manifest for manifest in helm.manifests(self.name, values)}
        spec = backends.named(self.settings.backend).pod_template(rendered)["spec"]
        return values | {"podSpec": helm.as_json(helm.trainer_pod(spec, self.settings.pod))}

    def _values(self) -> dict[str, Any]:
        settings = self.settings
        values, sizes = helm.placement_values(settings), self.submission.origin.sizes
        values["volume"] |= {} if settings.volume.claim else {"size": sizes["volume.size"]}
        return values | {
            "job": yaml_io.dump(self.job.to_dict()),
            "launch": self.submission.model_dump_json(),
            "submission": self.submission_id,
            "files": {
                name: base64.b64encode(path.read_bytes()).decode() for name, path in self.files.items()
            },
            "backend": backends.named(settings.backend).name,
            "nodes": self.shape.nodes,
            "procsPerNode": self.procs_per_node,
            "gpusPerNode": self.trainer_gpus,
            "vllm": {
                "servers": self.servers.count,
                "gpus": self.servers.gpus_each,
                "image": settings.vllm.image,
            }
            | self.server_requests,
            "gpuResource": settings.gpu_resource,
            **self.requests,
            "limitMemory": settings.memory != "auto",
            "sharedMemory": settings.shared_memory,
            "resources": settings.resources,
            "extraVolumes": settings.extra_volumes,
            "extraVolumeMounts": settings.extra_volume_mounts,
            "env": settings.env,
            "secrets": {name: reference.model_dump() for name, reference in settings.secrets.items()},
            "priorityClass": settings.priority_class or "",
            "queue": settings.queue or "",
            "annotations": settings.annotations,
            "timeLimitSeconds": math.ceil(round((settings.time_limit_hours or 0) * 3600, 6)),
            "port": host_port(self.name) if settings.pod.get("hostNetwork") else 0,
            "graceSeconds": sizes["grace_seconds"],
        }


def host_port(name: str) -> int:
    """Return the port on which a run's pods meet when they share their nodes' ports with other runs."""
    return 20000 + zlib.crc32(name.encode()) % 9000  # below NodePorts and the kernel's ephemeral ports


def claim_of(name: str, settings: ClusterSettings) -> str:
    """Return the name of the PersistentVolumeClaim that holds a run: the shared one, or its own."""
    return settings.volume.claim or f"{name}-data"


def label(text: str) -> str:
    """Turn any text into a valid start of a run's name: lower-case letters, digits and hyphens."""
    cleaned = re.sub(r"[^a-z0-9]+", "-", text.lower()).strip("-")
    return cleaned if cleaned[:1].isalpha() else f"run-{cleaned}".rstrip("-")


def check_name(name: str) -> str:
    """Return `name` if it is a valid name for a run, and otherwise raise `InputError`."""
    if not re.fullmatch(r"[a-z]([a-z0-9-]*[a-z0-9])?", name):
        raise InputError(
            f"'{name}' cannot name a run: use lower-case letters, digits and hyphens, as in '{label(name)}'"
        )
    return name


def _checked(name: str, shape: Topology, settings: ClusterSettings) -> str:
    limit = min(LONGEST_NAME, backends.named(settings.backend).longest_name(shape.nodes))
    if len(name) > limit:
        raise InputError(f"the name '{name}' has {len(name)} characters; choose a --name of at most {limit}")
    return check_name(name)
