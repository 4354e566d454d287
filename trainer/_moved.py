"""Keep released modules and names importable from where they were, with a DeprecationWarning.

`MOVED` maps an old place to the present one. Both are relative to `trainer`, and a row has one of two forms:

    "old.module": "new.module"            every name of the module that has no row of its own
    "old.module:Name": "new.module:Name"  one name that was renamed, or went elsewhere

The old module may be gone, may still exist, or may now be a package. A row names the final place, never
another row. Each module of a package that moved has its own row.

Every process imports this file, so it must stay quick to import: the standard library only.
"""

import importlib
import sys
import warnings
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import CodeType, ModuleType

MOVED: dict[str, str] = {
    "cli.local": "cli.train",
    "cli.local:RunFolder": "cli.use:RunFolder",
    "cli.local:evaluate": "cli.use:evaluate",
    "cli.local:predict": "cli.use:predict",
    "cli.onboarding": "cli.setup",
    "cli.options:Backend": "cli.options:BackendName",
    "cli.proving": "cli.reproduce",
    "cli.proving:Source": "cli.reproduce:RunSource",
    "cli.proving:report": "cli.report:report",
    "cli.submitting": "cli.submit",
    "cli.watching": "cli.runs",
    "cluster.agent": "cluster.kube.agent",
    "cluster.api": "cluster.kube.api",
    "cluster.api:patiently": "cluster.kube.api:retry",
    "cluster.helm": "cluster.kube.helm",
    "cluster.plan:PLACEHOLDER_IMAGE": "cluster.kube.helm:PLACEHOLDER_IMAGE",
    "cluster.plan:Plan": "cluster.plan:RunPlan",
    "cluster.plan:Shape": "cluster.plan:Topology",
    "cluster.plan:placement_values": "cluster.kube.helm:placement_values",
    "cluster.pods": "cluster.kube.pods",
    "cluster.submit:Submitted": "cluster.submit:SubmitOutcome",
    "cluster.survey": "cluster.discovery",
    "cluster.volume": "cluster.kube.volume",
    "data.decoding": "data.charsets",
    "engine.checkpoints": "engine.checkpoint.state",
    "engine.checkpoints:load": "engine.checkpoint.state:load_state",
    "engine.checkpoints:newest_whole": "engine.checkpoint.folders:latest_valid_checkpoint",
    "engine.checkpoints:save": "engine.checkpoint.state:save_state",
    "engine.checkpoints:snapshot": "engine.checkpoint.released:snapshot",
    "engine.checkpoints:write_whole": "engine.checkpoint.folders:write_atomically",
    "engine.journal": "engine.logging.run_writer",
    "engine.journal:Journal": "engine.logging.run_writer:RunWriter",
    "engine.method:Filmable": "inference:SupportsVideo",
    "engine.method:Report": "engine.method:StepOutput",
    "engine.pretrained": "pretrained",
    "engine.pretrained:Source": "pretrained:PretrainedSource",
    "engine.progress": "engine.logging.progress",
    "engine.ranks": "engine.distributed.ranks",
    "engine.sharding": "engine.distributed.sharding",
    "engine.sharding:as_part_of": "engine.distributed.sharding:from_local",
    "engine.sharding:part_for": "engine.distributed.sharding:local_shard",
    "engine.sharding:wholes": "engine.distributed.sharding:full_tensors",
    "engine.trackers": "engine.logging.trackers",
    "methods.actor_critic.maths:adapted_kl_coef": "rl.kl:adapted_kl_coef",
    "methods.actor_critic.maths:approximate_kl": "rl.kl:k3",
    "methods.actor_critic.maths:entropy": "rl.losses:entropy",
    "methods.actor_critic.maths:gae": "rl.advantages:gae",
    "methods.actor_critic.maths:standardised": "rl.advantages:standardised",
    "methods.actor_critic.method:KlCoefficient": "rl.kl:KlCoefficient",
    "methods.actor_critic.method:by_rows": "rl.chunking:by_rows",
    "methods.actor_critic.natural_gradient:dot": "rl.chunking:dot",
    "methods.diffusion.backbone:Prediction": "methods.diffusion.backbone:BackboneOutput",
    "methods.diffusion.judges": "methods.diffusion.reward_models",
    "methods.diffusion.opening": "methods.diffusion.loading",
    "methods.diffusion.rewards:Batch": "methods.diffusion.rewards:ImageBatch",
    "methods.diffusion.rewards:Scorer": "methods.diffusion.rewards:ImageScorer",
    "methods.diffusion.task:Episode": "methods.diffusion.task:DenoisingEpisode",
    "methods.diffusion.task:Task": "methods.diffusion.task:ScheduleTask",
    "methods.gec.reinforce:Episode": "methods.gec.reinforce:CorrectionEpisode",
    "methods.gec.settings:Sources": "methods.gec.settings:CorpusSources",
    "methods.trajectory.environment:Environment": "methods.trajectory.environment:GymEnvironment",
    "methods.trajectory.gpt:Shape": "methods.trajectory.gpt:GptConfig",
    "methods.trajectory.method:Trajectory": "methods.trajectory.method:TrajectoryTransformer",
    "methods.trajectory.policy:Policy": "methods.trajectory.policy:PlanningPolicy",
    "methods.trajectory.task:Task": "methods.trajectory.task:TrajectoryTask",
    "rewards.advantages": "rl.advantages",
    "runs.attempt": "runs.control.attempt",
    "runs.card": "runs.reporting.card",
    "runs.changes:HARMLESS": "launch.released:HARMLESS",
    "runs.changes:LENGTH": "launch.released:LENGTH",
    "runs.changes:NEVER_AUTO": "launch.released:NEVER_AUTO",
    "runs.changes:ROUNDING": "launch.released:ROUNDING",
    "runs.charts": "runs.reporting.charts",
    "runs.compare": "runs.reporting.compare",
    "runs.console": "runs.reporting.console",
    "runs.files:whole_folder": "runs.files:atomic_directory",
    "runs.hold": "runs.control.lease",
    "runs.hold:HeldError": "runs.control.lease:LeaseHeldError",
    "runs.hold:Hold": "runs.control.lease:Lease",
    "runs.report": "runs.reporting.report",
    "runs.report:Shown": "runs.reporting.report:RunView",
    "runs.verdict": "runs.reporting.verdict",
    "spec.job:Decay": "spec.sections:Decay",
    "spec.job:BestSettings": "spec.sections:BestSettings",
    "spec.job:Extension": "spec.sections:Extension",
    "supervisor.hub": "launch.hub",
    "supervisor.meeting": "supervisor.rendezvous",
    "supervisor.meeting:Orders": "supervisor.rendezvous:RendezvousState",
    "supervisor.meeting:Ticket": "supervisor.rendezvous:JoinRequest",
    "supervisor.pod:CONFIG": "launch.submission:CONFIG",
    "supervisor.pod:OTHER_VOLUMES": "launch.submission:OTHER_VOLUMES",
    "supervisor.pod:Submission": "launch.submission:Submission",
    "supervisor.pod:VOLUME": "launch.submission:VOLUME",
    "supervisor.pod:run_folder": "launch.submission:run_folder",
    "supervisor.prepare": "launch.prepare",
    "supervisor.requirements": "launch.requirements",
    "supervisor.rerun": "launch.rerun",
    "methods.actor_critic.joint_loss:JointLoss": "methods.actor_critic.method:ActorCritic",
    "methods.actor_critic.nlpo:MaskedEpisode": "text.released.episodes:MaskedEpisode",
    "methods.actor_critic.settings:JointLossJob": "methods.actor_critic.settings:ActorCriticJob",
    "text.alarms": "text.rollout.health",
    "text.alarms:Alarms": "text.rollout.health:HealthChecks",
    "text.architecture": "text.memory.architecture",
    "text.attention": "text.kernels.attention",
    "text.attention:Plan": "text.kernels.attention:Attention",
    "text.attention:Rule": "text.kernels.attention:LayerAttentionConfig",
    "text.attention:mix": "text.kernels.attention:dense_attention",
    "text.attention:NAME": "text.models.attention:PACKED_ATTENTION",
    "text.beams": "text.generation.beams",
    "text.blocks": "text.models.blocks",
    "text.codec": "text.data.rendering",
    "text.codec:Codec": "text.data.rendering:Renderer",
    "text.cuda_graphs": "text.models.decoders.cuda_graphs",
    "text.cuda_graphs:Replayed": "text.models.decoders.cuda_graphs:CudaGraphRunner",
    "text.decoding": "text.models.decoders.plain",
    "text.decoding:Output": "text.models.decoders.plain:DecoderOutput",
    "text.decoding:stretch_on": "text.models.decoders.plain:sync_interval",
    "text.distribution": "text.models.distribution",
    "text.episodes": "text.released.episodes",
    "text.episodes:Example": "text.types:Example",
    "text.exported": "text.eval.exported",
    "text.exported:ExportedPolicy": "text.released.exported:ExportedPolicy",
    "text.exported:task_of_export": "text.released.exported:task_of_export",
    "text.head": "text.models.head",
    "text.head:Prediction": "text.models.head:ModelOutput",
    "text.head:Head": "text.models.head:LmHead",
    "text.layout": "text.models.layout",
    "text.layout:Group": "text.types:Group",
    "text.layout:in_rows": "text.models.layout:pad",
    "text.metrics": "text.eval.metrics",
    "text.metrics.diversity": "text.eval.diversity",
    "text.metrics.likelihood": "text.eval.likelihood",
    "text.model": "text.models.language_model",
    "text.model:Scorer": "text.models.language_model:SupportsPredict",
    "text.order": "text.data.order",
    "text.order:Order": "text.data.order:DataOrder",
    "text.prepacked": "text.models.prepacked",
    "text.prompts": "text.config.prompts",
    "text.references": "text.config.references",
    "text.rewards.batch:Batch": "text.rewards.batch:RewardBatch",
    "text.rewards:Scorer": "text.rewards:RewardFunction",
    "text.sampling": "text.generation.sampling",
    "text.sampling:Completion": "text.types:Completion",
    "text.sampling:draw": "text.kernels.plain:draw",
    "text.score_settings": "text.config.scores",
    "text.self_check": "text.models.self_check",
    "text.self_check:why_not_shared": "text.models.self_check:packed_attention_unsupported",
    "text.seq2seq": "text.models.decoders.seq2seq",
    "text.settings": "text.config.job",
    "text.settings:DataSettings": "text.config.data:DataSettings",
    "text.settings:EvaluationSettings": "text.config.evaluation:EvaluationSettings",
    "text.settings:Load": "text.config.job:MemoryProfile",
    "text.settings:LoraSettings": "text.config.model:LoraSettings",
    "text.settings:SamplingSettings": "text.config.sampling:SamplingSettings",
    "text.settings:TextModelSettings": "text.config.model:TextModelSettings",
    "text.sharded_copy": "text.models.fsdp",
    "text.sharded_copy:ShardedCopy": "text.models.fsdp:JoiningFsdpModel",
    "text.shared_decoder": "text.models.decoders.shared_prefix",
    "text.shared_decoder:SharedDecoder": "text.models.decoders.shared_prefix:SharedPrefixDecoder",
    "text.task": "text.released.task",
    "text.task:Key": "text.rollout.single_turn:Key",
    "text.tiles": "text.kernels.tiles",
    "text.tiles:in_one_row": "text.models.layout:pack",
    "text.tiles:Tiles": "text.kernels.tiles:TiledAttention",
    "text.tuning": "text.models.trainable",
    "text.tuning:TunedModel": "text.models.trainable:TrainableModel",
    "text.working_copy": "text.models.mixed_precision",
    "text.working_copy:WorkingCopy": "text.models.mixed_precision:MixedPrecisionModel",
    "text.writing": "text.released.writing",
    "methods.ilql.trajectories:Trajectory": "methods.ilql.trajectories:Dialogue",
    "methods.ilql.trajectories:trajectory_of": "methods.ilql.trajectories:dialogue_of",
}


class _Table:
    """The rows of a table such as `MOVED` under their full names, grouped by the old module."""

    def __init__(self, package: str, rows: dict[str, str]) -> None:
        self.modules: dict[str, str] = {}
        self.names: dict[str, dict[str, tuple[str, str]]] = {}
        for old, new in rows.items():
            old_module, _, old_name = f"{package}.{old}".partition(":")
            new_module, _, new_name = f"{package}.{new}".partition(":")
            if old_name:
                self.names.setdefault(old_module, {})[old_name] = (new_module, new_name)
            else:
                self.modules[old_module] = new_module

    def __contains__(self, module: str) -> bool:
        return module in self.modules or module in self.names

    def locate(self, module: ModuleType, name: str) -> tuple[str, str] | None:
        """Return the module and the name that now stand for an attribute that `module` lacks, if any do."""
        old = module.__name__
        if place := self.names.get(old, {}).get(name):
            return place
        if old not in self.modules or name.startswith("__"):
            return None
        # `from package import child` imports the child only if the package has no such attribute.
        if f"{old}.{name}" in self or _find_source(f"{old}.{name}", vars(module).get("__path__", [])):
            return None
        return self.modules[old], name

    def public_names(self, module: ModuleType) -> list[str]:
        """Return what `from module import *` gives, the names that moved included."""
        old = module.__name__
        inherited = vars(importlib.import_module(self.modules[old])) if old in self.modules else {}
        names = {*vars(module), *self.names.get(old, ()), *inherited}
        return sorted(name for name in names if not name.startswith("_"))

    def forward_reads(self, module: ModuleType) -> None:
        """Give `module` a `__getattr__` (PEP 562) that finds the names that have left it."""
        own_getattr = vars(module).get("__getattr__")

        def get(name: str) -> object:
            if name == "__all__":
                return self.public_names(module)
            if place := self.locate(module, name):
                home = importlib.import_module(place[0])
                if hasattr(home, place[1]):
                    # Importing a module that is gone has already said where most of its names went.
                    if not isinstance(module, _Alias) or name in self.names.get(module.__name__, ()):
                        _warn(f"{module.__name__}.{name}", ".".join(place))
                    return getattr(home, place[1])
            if own_getattr:
                return own_getattr(name)
            raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")

        vars(module)["__getattr__"] = get


class _Alias(ModuleType):
    """A module that no longer exists. Writes go to the new place too, so that patching it still works."""

    def __init__(self, name: str, table: _Table) -> None:
        super().__init__(name)
        vars(self)["_table"] = table

    def __setattr__(self, name: str, value: object) -> None:
        if place := self._table.locate(self, name):
            setattr(importlib.import_module(place[0]), place[1], value)
        else:
            super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        if place := self._table.locate(self, name):
            delattr(importlib.import_module(place[0]), place[1])
        else:
            super().__delattr__(name)

    def __dir__(self) -> list[str]:
        return list(self._table.public_names(self))


class _AliasLoader:
    """Loads a module that no longer exists."""

    def __init__(self, table: _Table) -> None:
        self._table = table

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _Alias(spec.name, self._table)

    def exec_module(self, module: ModuleType) -> None:
        _warn(module.__name__, self._successors(module.__name__))
        self._table.forward_reads(module)

    def get_code(self, name: str) -> CodeType | None:
        """Return what `python -m` runs for the old name: the new module, as the main program."""
        if name not in self._table.modules:
            return None
        new = self._table.modules[name]
        source = (
            f"import runpy, warnings; warnings.warn({_message(name, new)!r}, DeprecationWarning); "
            f"runpy.run_module({new!r}, run_name='__main__', alter_sys=True)"
        )
        return compile(source, f"<{name}>", "exec")

    def _successors(self, name: str) -> str:
        homes = sorted({home for home, _ in self._table.names.get(name, {}).values()})
        return self._table.modules.get(name) or " and ".join(homes)


class _ForwardingLoader(SourceFileLoader):
    """Loads a module that still exists, and forwards the names that have left it."""

    table: _Table

    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        self.table.forward_reads(module)


class _Finder:
    """The import hook. It answers only for the old modules of its table."""

    def __init__(self, table: _Table) -> None:
        self._table = table

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self._table:
            return None
        if (spec := _find_source(name, path or [])) and spec.origin:
            loader = spec.loader = _ForwardingLoader(name, spec.origin)
            loader.table = self._table
            return spec
        is_package = any(old.startswith(f"{name}.") for old in (*self._table.modules, *self._table.names))
        return ModuleSpec(name, _AliasLoader(self._table), is_package=is_package)  # type: ignore[arg-type]


def _find_source(name: str, path: Sequence[str]) -> ModuleSpec | None:
    spec = PathFinder.find_spec(name, path)
    # A package that moved leaves its __pycache__ in a checkout, which Python takes for a namespace package.
    return spec if spec and spec.origin else None


def _message(old: str, new: str) -> str:
    return f"{old} has moved to {new}"


def _warn(old: str, new: str) -> None:
    # Python skips importlib's frames, so the third is the line that used the old name.
    warnings.warn(_message(old, new), DeprecationWarning, stacklevel=3)


def install(package: str, rows: dict[str, str]) -> None:
    """Make the old places in `rows` importable. Call it before any module of `package` is imported."""
    sys.meta_path.insert(0, _Finder(_Table(package, rows)))
