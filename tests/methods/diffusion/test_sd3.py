"""Our loop beside diffusers' own pipeline, and how a pipeline is found."""

import fnmatch
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.support import tiny_images
from tests.support.running import build, load, train
from trainer import inference
from trainer.errors import InputError
from trainer.methods.diffusion.denoiser import Fixed


@pytest.mark.parametrize(("guidance", "height"), [(7.0, 16), (1.0, 24)])
def test_a_fixed_schedule_gives_the_pipelines_own_latents_and_images(project, guidance, height):
    denoiser = build(
        "diffusion-sd3.yaml", f"sampling={{guidance: {guidance}, height: {height}}}"
    ).task.denoiser
    prompts, noise = ["a b", "d e f", "a b"], denoiser.noise([(0,), (1,), (2,)])
    pipeline = tiny_images.pipeline()
    options = {"num_inference_steps": 5, "guidance_scale": guidance, "height": height, "latents": noise}
    wanted = pipeline(prompts, output_type="latent", **options).images
    found = denoiser.denoise(prompts, noise, Fixed([pipeline.scheduler.sigmas[1:].tolist()] * 3)).latents
    assert (wanted - noise).abs().max() > 0.5
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=1e-4)
    for ours, theirs in zip(denoiser.images(found), pipeline(prompts, **options).images, strict=True):
        assert np.abs(np.asarray(ours, int) - np.asarray(theirs, int)).max() <= 1


@pytest.mark.parametrize("job", ["diffusion.yaml", "diffusion-sd3.yaml"])
def test_a_bf16_backbone_leaves_the_policy_in_fp32_and_on_policy(project, job):
    method = build(job, "algorithm={epochs: 1, minibatches: 1}", dtype="bf16")
    assert {weight.dtype for weight in method.task.denoiser.backbone.network.parameters()} == {torch.bfloat16}
    assert method.step(1).metrics["ratio"] == pytest.approx(1, abs=1e-5)


def test_a_pipeline_without_t5_trains(project):
    index = Path("models/sd3/model_index.json")
    for part in ("text_encoder_3", "tokenizer_3"):
        shutil.rmtree(index.parent / part)
        index.write_text(json.dumps(json.loads(index.read_text()) | {part: [None, None]}))
    assert build("diffusion-sd3.yaml").step(1).metrics["grad_norm"] > 0


COMMIT = "c" * 40


def on_the_hub(remote, name, monkeypatch):
    """Serve a folder as the model maker/NAME, and return where its files are downloaded to."""
    cached = Path.cwd() / f"cache/models--maker--{name}/snapshots" / COMMIT

    def download(name, revision, allow_patterns, ignore_patterns):
        cached.mkdir(parents=True, exist_ok=True)
        for file in (path.relative_to(remote) for path in remote.rglob("*") if path.is_file()):
            wanted, skipped = (
                [p for p in each if fnmatch.fnmatch(file, p)] for each in (allow_patterns, ignore_patterns)
            )
            if wanted and not skipped:
                (cached / file).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(remote / file, cached / file)
        return str(cached)

    monkeypatch.setattr("trainer.launch.hub.snapshot_download", download)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(Path.cwd() / "cache"))
    return cached


def test_image_reward_is_fetched_and_pinned_though_it_has_no_configuration(project, monkeypatch):
    on_the_hub(project / "models/image_reward", "judge", monkeypatch)
    reward = "rewards=[{type: image_reward, model: maker/judge, tokenizer: models/clip}]"
    run = train("diffusion.yaml", "run", reward, "train.steps=1", "data.val=null")
    assert json.loads(run.lock.read_text())["job"]["rewards"][0]["revision"] == COMMIT


def test_a_hub_pipeline_is_fetched_without_its_copies_and_pinned(project, monkeypatch):
    remote, commit = project / "models/sd3", COMMIT
    copies = [
        "sd3.safetensors",
        "transformer/diffusion_pytorch_model.fp16.safetensors",
        "other/t5.safetensors",
    ]
    (remote / "other").mkdir()
    for name in copies:
        (remote / name).write_text("the same weights again")

    cached = on_the_hub(remote, "sd3", monkeypatch)
    run = train("diffusion-sd3.yaml", "run", "model.name=maker/sd3", "train.steps=1")
    assert json.loads(run.lock.read_text())["job"]["model"]["revision"] == commit
    assert not any((cached / name).exists() for name in copies)
    assert sorted(file.name for file in run.export.iterdir()) == [
        "README.md",
        "policy.json",
        "policy.safetensors",
    ]
    job = load("diffusion-sd3.yaml", "model.name=maker/sd3", f"model.revision={commit}")
    (made,) = inference.open_export(job, run, []).predict([{"prompt": "j j"}])
    assert made["png"].startswith(b"\x89PNG")


def test_a_size_that_the_patches_do_not_fill_is_refused(project):
    with pytest.raises(InputError, match="multiples of 4, up to 32"):
        build("diffusion-sd3.yaml", "sampling.width=18")
