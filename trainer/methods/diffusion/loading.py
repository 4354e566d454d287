"""Load a job's frozen backbone, whole on each rank or sharded over them."""

from pathlib import Path

from huggingface_hub import snapshot_download

from trainer.engine.method import Context
from trainer.errors import InputError
from trainer.methods.diffusion import inputs
from trainer.methods.diffusion.backbone import Backbone
from trainer.methods.diffusion.denoiser import Denoiser
from trainer.methods.diffusion.flow_model import FlowBackbone, FlowTransformer
from trainer.methods.diffusion.settings import DiffusionJob
from trainer.rl.alignment import align
from trainer.spec.fields import CodeRef
from trainer.usercode import loading


def folder_of(name: str, revision: str) -> Path:
    """Return a backbone's local folder. The supervisor has downloaded it, so this does not go online."""
    if Path(name).is_absolute():
        return Path(name)
    found = snapshot_download(
        name, revision=revision, allow_patterns="model_index.json", local_files_only=True
    )
    return Path(found)


def open_denoiser(folder: Path, job: DiffusionJob, context: Context) -> Denoiser:
    """Load the frozen backbone in `folder`, shard it if the job asks, and return its denoiser."""
    backbone = _load(folder, job, context)
    backbone.network.requires_grad_(False)
    align(backbone.network)
    if context.shards:
        for module in (*backbone.blocks(), backbone.network):
            context.shards.shard(module)
    else:
        backbone.network.to(context.device)
    guidance = backbone.usual_guidance if job.sampling.guidance is None else job.sampling.guidance
    return Denoiser(backbone, guidance, context)


def _load(folder: Path, job: DiffusionJob, context: Context) -> Backbone:
    sampling = job.sampling
    if job.model.loader:
        return _from_the_loader(job.model.loader, folder, job, context)
    if not inputs.is_flow_export(folder):
        from trainer.methods.diffusion.sd3 import StableDiffusion3  # diffusers takes seconds to import

        return StableDiffusion3(folder, sampling, context)
    network = FlowTransformer.load(folder).to(context.device, context.dtype)
    if {sampling.height, sampling.width} - {None, network.config.size}:
        raise InputError(
            f"sampling.height and sampling.width: this backbone only draws {network.config.size}"
        )
    if sampling.guidance not in (None, 1) and not network.config.guidable:
        raise InputError("sampling.guidance needs a backbone trained with algorithm.label_dropout above 0")
    return FlowBackbone(network)


def _from_the_loader(loader: CodeRef, folder: Path, job: DiffusionJob, context: Context) -> Backbone:
    backbone = loading.load(loader)(folder, job.sampling, context.device, context.dtype)
    members = [*Backbone.__annotations__, *(name for name in vars(Backbone) if not name.startswith("_"))]
    if missing := [name for name in members if not hasattr(backbone, name)]:
        raise InputError(
            f"model.loader: what {loader} returned is no Backbone; it lacks {', '.join(missing)}"
        )
    return backbone
