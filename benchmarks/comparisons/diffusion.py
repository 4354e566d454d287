"""A learned noise schedule (TPDM) beside the best fixed one."""

import math
from itertools import product
from statistics import fmean

import numpy as np

from comparisons.trial import picked, reopened
from trainer import api

DIGITS_IN_AN_IMAGE = range(5)
SHIFTS = (0.5, 0.7, 1.0, 1.4, 2.0)


class Schedules:
    """Scores fixed noise levels on the same `count` images, whose prompts take turns."""

    def __init__(self, task, job, purpose, count):
        from trainer.methods.diffusion.rewards import Starts

        rows, noise = task.rows["train"], task.denoiser.noise([(job.seed, purpose, n) for n in range(count)])
        self.starts = Starts([rows[n % len(rows)] for n in range(count)], noise, task.denoiser)
        self._task, self._settings, self._count = task, job.algorithm, count

    def rewards(self, levels):
        from trainer.methods.diffusion import maths
        from trainer.methods.diffusion.denoiser import Fixed

        qualities = self._task.qualities(self.starts, Fixed([levels] * self._count))
        shift, gamma = self._settings.quality_shift, self._settings.gamma
        return [maths.discounted(quality + shift, len(levels), gamma) for quality in qualities]


def grid_of(steps):
    from trainer.methods.diffusion.settings import FixedSchedule

    return [FixedSchedule(steps=n, shift=shift).levels() for n, shift in product(steps, SHIFTS)]


def best_fixed_schedule(task, job, steps):
    """Search steps and shifts, and then each noise level, on as many images as the policy trained on."""
    from scipy.optimize import minimize

    schedules, grid = Schedules(task, job, "control", count := 100), grid_of(steps)

    def levels_of(inner):
        return [*sorted(set(map(float, inner.clip(1e-3, 1 - 1e-3))), reverse=True), 0.0]

    found = minimize(
        lambda inner: -fmean(schedules.rewards(levels_of(inner))),
        max(grid, key=lambda levels: fmean(schedules.rewards(levels)))[:-1],
        method="Nelder-Mead",
        options={"maxfev": job.train.steps * job.train.batch_size * job.algorithm.k // count - len(grid)},
    )
    return levels_of(found.x)


def gain_in_hindsight(task, job, sigmas, steps):
    """Stretch a schedule to other numbers of steps, and see what choosing each image's best would add."""
    schedules, knots = Schedules(task, job, "hindsight", 200), np.linspace(0, 1, len(sigmas) + 1)
    stretched = (np.interp(np.arange(1, n + 1) / n, knots, [1, *sigmas]).tolist() for n in steps)
    table = np.array([schedules.rewards(levels) for levels in stretched])
    return table.max(0).mean() - table.mean(1).max()


def beside(result, sigmas):
    """Return the policy's evaluation, and the figures of fixed levels on the same noise."""
    found = reopened(result, "val", {"evaluation.fixed": {"sigmas": sigmas}}).evaluate("val")
    fixed = {name: found.metrics[f"fixed_{name}"] for name in ("reward", "quality")}
    return found, fixed | {"steps": len(sigmas)}


def template(trial):
    """The template's ten digits, which are all about as hard to draw."""
    result = trial.train("run", "diffusion", {"train.eval_every": None, "first.train.eval_every": None})
    job, task = api.load("diffusion", {"seed": trial.seed}), reopened(result, "train")
    sigmas = best_fixed_schedule(task, job, range(5, 13))
    found, fixed = beside(result, sigmas)
    return {
        "trained": picked(found.metrics, "reward", "quality", "steps"),
        "its start": picked(result.metrics["val"]["before"], "reward", "quality", "steps"),
        "the best fixed schedule": fixed
        | {"gain in hindsight": gain_in_hindsight(task, job, sigmas, range(5, 14))},
    }


def draw_scenes(folder):
    """Write 16 x 16 images with 0 to 4 of scikit-learn's digits in the corners, a class for each count."""
    from PIL import Image
    from sklearn.datasets import load_digits

    digits, generator = (load_digits().images * 255 / 16).round(), np.random.default_rng(0)
    for count, number in product(DIGITS_IN_AN_IMAGE, range(600)):
        corners = np.zeros((4, 8, 8), np.uint8)
        corners[generator.permutation(4)[:count]] = generator.choice(digits, count)
        (folder / str(count)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.block([[*corners[:2]], [*corners[2:]]])).save(folder / f"{count}/{number}.png")
    return str(folder)


def tpdm(trial):
    """A prompt asks for 0 to 4 digits, so that some images have far more detail than others."""
    with trial.shared() as shared:
        scenes = shared.once("scenes", lambda: draw_scenes(shared.folder / "scenes"))
        sizes = {"model.size": 16, "model.patch": 4, "train.eval_every": None}
        backbone = shared.train("flow", "flow", sizes | {"data.train": scenes})
    prompts = trial.write("prompts.txt", "".join(f"{count}\n" for count in DIGITS_IN_AN_IMAGE))
    settings = {
        "first": None,
        "model.name": backbone.export,
        "data": {"train": prompts, "val": prompts},
        "evaluation.images_per_prompt": 100,
        "train.eval_every": None,
    }
    result = trial.train("run", "diffusion", settings)
    job, task = api.load("diffusion", settings | {"seed": trial.seed}), reopened(result, "train")
    sigmas = best_fixed_schedule(task, job, range(2, 13))
    found, fixed = beside(result, sigmas)
    # Rounding up gives the control more steps than the policy takes on average.
    as_long = best_fixed_schedule(task, job, [math.ceil(found.metrics["steps"])])
    by_prompt = {
        f"steps for {count}": fmean(each["steps"] for each in found.samples if each["prompt"] == str(count))
        for count in DIGITS_IN_AN_IMAGE
    }
    return {
        "trained": picked(found.metrics, "reward", "quality", "steps") | by_prompt,
        "the best fixed schedule": fixed
        | {"gain in hindsight": gain_in_hindsight(task, job, sigmas, range(1, 17))},
        "the best fixed schedule of as many steps": beside(result, as_long)[1],
        "even levels, with each image's own steps": {
            name: found.metrics[f"even_{name}"] for name in ("reward", "quality")
        },
    }
