import math

import pytest
import torch
import transformers
from numpy.random import RandomState
from PIL import Image

from tests.support.running import build, rlk_here, train
from tests.support.tiny_images import PROMPTS
from trainer.errors import InputError, RlkError
from trainer.methods.diffusion.reward_models import ImageRewardModel
from trainer.methods.diffusion.rewards import ImageBatch, Starts, quality_from


def scored(*rewards):
    """The job's rewards of a batch with two images for each prompt."""
    method = build("diffusion.yaml", f"rewards=[{', '.join(rewards)}]")
    denoiser, rows = method.task.denoiser, method.task.rows["train"]
    starts = Starts(rows, denoiser.noise([(n,) for n in range(5)]), denoiser)
    batch = ImageBatch(
        starts, 2, starts.solution(4).repeat_interleave(2, 0) + torch.tensor([0, 0.1] * 5).view(-1, 1, 1, 1)
    )
    return batch, [
        each.reward for each in quality_from(method.job.rewards, rows, method.context).score(batch)
    ]


def test_closeness_is_to_the_solution_from_the_same_noise(project):
    _, found = scored("{type: closeness, steps: 4, tolerance: 0.02}")
    assert found == pytest.approx([1, math.exp(-0.5)] * 5, rel=1e-4)


def test_a_classifier_gives_the_probability_of_its_label_or_of_the_prompt(project):
    batch, named = scored("{type: classifier, model: models/vit, label: c, batch_size: 3}")
    _, own = scored("{type: classifier, model: models/vit}")
    pixels = transformers.ViTImageProcessorPil.from_pretrained("models/vit")(
        batch.images, return_tensors="pt"
    )
    wanted = transformers.ViTForImageClassification.from_pretrained("models/vit")(**pixels).logits.softmax(-1)
    assert named == pytest.approx(wanted[:, 1].tolist(), abs=1e-5)
    assert own == pytest.approx([wanted[n, n // 2].item() for n in range(10)], abs=1e-5)


def test_clip_gives_the_scaled_cosine_of_an_image_and_its_own_prompt(project):
    batch, found = scored("{type: clip, model: models/clip, batch_size: 4}")
    model = transformers.CLIPModel.from_pretrained("models/clip")
    processor = transformers.CLIPImageProcessorPil.from_pretrained("models/clip")
    tokenizer = transformers.AutoTokenizer.from_pretrained("models/clip")
    for number, image in enumerate(batch.images):
        output = model(
            **processor(image, return_tensors="pt"), **tokenizer(PROMPTS[number // 2], return_tensors="pt")
        )
        wanted = model.logit_scale.exp() * torch.cosine_similarity(output.image_embeds, output.text_embeds)
        assert found[number] == pytest.approx(wanted.item(), abs=1e-4)


def test_a_function_gets_prompts_and_images_and_may_abstain(project):
    (project / "mine.py").write_text(
        "def judge(prompts, images, scale):\n"
        "    assert {(image.mode, image.size) for image in images} == {('RGB', (4, 4))}\n"
        "    return [None if prompt == 'c' else scale * len(prompt) for prompt in prompts]\n"
        "def short(images):\n"
        "    return [1]\n"
    )
    _, found = scored("{type: python, function: 'mine.py:judge', weight: 2, kwargs: {scale: 10}}")
    assert found[::2] == [60, None, 100, 60, 20]
    with pytest.raises(RlkError, match="'short' returned 1 scores for 10 images"):
        scored("{type: python, function: 'mine.py:short'}")


def test_models_and_labels_that_cannot_score_are_refused_before_training(project):
    with pytest.raises(InputError, match="has no label 'z'"):
        scored("{type: classifier, model: models/vit, label: z}")
    (project / "other.txt").write_text("c\nj\n")
    with pytest.raises(InputError, match=r"other.txt:2: .* has no label 'j'"):
        build("diffusion-sd3.yaml", "data.val=other.txt", "rewards=[{type: classifier, model: models/vit}]")
    with pytest.raises(InputError, match="does not match images with text"):
        scored("{type: clip, model: models/vit}")


@pytest.mark.parametrize(
    "reward", ["{type: clip, model: models/clip}", "{type: classifier, model: models/vit}"]
)
def test_a_reward_model_scores_in_fp32_whatever_the_jobs_precision(project, reward):
    batch, expected = scored(reward)
    method = build("diffusion.yaml", f"rewards=[{reward}]", dtype="bf16")
    quality = quality_from(method.job.rewards, batch.rows, method.context)
    assert [each.reward for each in quality.score(ImageBatch(batch.starts, 2, batch.latents))] == expected


def test_image_reward_gives_the_scores_of_its_authors_code(project):
    """The known answers are from the package `image-reward` 1.5, for the same weights."""
    job = (
        "rewards=[{type: image_reward, model: models/image_reward, tokenizer: models/clip, batch_size: 2}]",
    )
    method = build("diffusion.yaml", *job)
    shapes = [(8, 8, 3), (6, 9, 3), (300, 250, 3)]
    images = [
        Image.fromarray(RandomState(n).randint(0, 256, shape, "uint8")) for n, shape in enumerate(shapes)
    ]
    found = ImageRewardModel(method.job.rewards[0], method.context).score(["a b", "c", "d e " * 30], images)
    assert found == pytest.approx([-2.01244, -2.03716, -1.71153], abs=1e-4)
    with pytest.raises(InputError, match=r"models/clip has no file ImageReward\.pt"):
        build("diffusion.yaml", *job, "rewards.0.model=models/clip")


@pytest.mark.long
def test_a_run_whose_image_reward_is_random_replays(project):
    (project / "mine.py").write_text(
        "import random\ndef judge(images): return [random.SystemRandom().random() for _ in images]"
    )
    judge = "[{type: python, function: 'mine.py:judge'}]"
    train("diffusion.yaml", "run", f"rewards={judge}", f"metrics={judge}", "train.steps=2")
    assert "2 steps agree bit for bit" in rlk_here("rerun", "run", "--verify", "--replay").stdout
    rlk_here("rerun", "run", "--verify", code=3)
