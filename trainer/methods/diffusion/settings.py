"""The settings of `flow` and `diffusion`, and the checks of their images, prompts and backbone folders."""

import json
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from trainer.data.rows import Row, read_rows
from trainer.errors import InputError, require, suggest
from trainer.runs import files
from trainer.spec import refs
from trainer.spec.fields import (
    CodeRef,
    Count,
    FileRef,
    Fraction,
    ModelRef,
    Natural,
    NonNegative,
    Positive,
    Section,
    setting,
)
from trainer.spec.job import ExportTraits, Job
from trainer.spec.sections import ModelSettings, OptimizerSettings, TrainSettings
from trainer.spec.sources import Encoding, OneSource, columns_setting, encoding_setting, is_here
from trainer.usercode.settings import PythonSettings, RewardSettings

FLOW_TYPE = "rlk-flow"
PIPELINE_TYPE = "StableDiffusion3Pipeline"
ONLY_CLASS = "image"
_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".bmp", ".gif", ".tif", ".tiff")


def _require(method: str, *modules: str) -> None:
    for module in modules:
        require(module, "diffusion", f"the method '{method}'")


class FlowModelSettings(ModelSettings):
    name: ModelRef | None = setting(  # type: ignore[assignment]
        None, "An earlier `flow` export to go on from, whose own sizes and classes then hold."
    )
    size: Count = setting(8, "The side of the square images, in pixels.")
    channels: Literal[1, 3] = setting(1, "The number of colour channels.")
    patch: Count = setting(2, "The side of a patch, in pixels.")
    width: Count = setting(64, "The transformer's hidden size.")
    layers: Count = setting(3, "The number of transformer blocks.")
    heads: Count = setting(4, "The number of attention heads.")

    @model_validator(mode="after")
    def _sizes_divide(self) -> Self:
        if self.size % self.patch:
            raise ValueError(f"size ({self.size}) must be a multiple of patch ({self.patch})")
        if self.width % self.heads:
            raise ValueError(f"width ({self.width}) must be a multiple of heads ({self.heads})")
        return self


class ImageData(Section):
    train: FileRef | None = setting(
        None, "A folder of images with a subfolder for each class; null takes scikit-learn's digits."
    )
    val: FileRef | None = setting(None, "A folder of validation images. The digits hold out every tenth.")


class FlowSettings(Section):
    label_dropout: Annotated[float, Field(ge=0, lt=1, strict=True)] = setting(
        0.1, "The share of images that are trained without their class, which guidance needs."
    )


class FlowSampling(Section):
    steps: Count = setting(32, "The number of Euler steps for an image.")
    guidance: NonNegative = setting(1.0, "The scale of classifier-free guidance, where 1 is none.")


class FlowJob(Job):
    may_be_exact: ClassVar[bool] = True
    model: FlowModelSettings = FlowModelSettings()
    data: ImageData = setting(ImageData(), "The data to train and evaluate on.")
    algorithm: FlowSettings = setting(FlowSettings(), "The method's own hyperparameters.")
    sampling: FlowSampling = setting(FlowSampling(), "How images are sampled.")
    optimizer: OptimizerSettings = OptimizerSettings(lr=2e-3)
    train: TrainSettings = TrainSettings(batch_size=128)

    @model_validator(mode="after")
    def _can_be_guided(self) -> Self:
        if self.sampling.guidance != 1 and not self.algorithm.label_dropout:
            raise ValueError("sampling.guidance needs algorithm.label_dropout above 0")
        return self

    def eval_splits(self) -> list[str]:
        return ["val"] if self.data.val or not self.data.train else []

    def read_split(self, split: str) -> list[Row]:
        folder = getattr(self.data, split)
        return images_in(Path(folder)) if folder else digits(split)

    def read_data(self) -> dict[str, list[Row]]:
        _require("flow", "PIL", *([] if self.data.train else ["sklearn"]))
        name = self.model.name
        if name and not self.first and not refs.is_remote(name) and not is_flow_export(Path(name)):
            raise InputError(
                f"model.name: `flow` goes on only from its own export, and {name} is not one. "
                "To use it as the backbone of a `diffusion` job, set `first: null` there."
            )
        here = [split for split in ("train", *self.eval_splits()) if is_here(getattr(self.data, split))]
        data = {split: self.read_split(split) for split in here}
        if "train" in data:
            check_classes(data.get("val", []), classes_of(data["train"]))
        return data


class BackboneSettings(ModelSettings):
    name: ModelRef | None = setting(  # type: ignore[assignment]
        None,
        "The frozen backbone: a Stable Diffusion 3 pipeline or a `flow` export. It may be null after "
        "`first`.",
    )
    loader: CodeRef | None = setting(
        None, "Your own function that makes a `Backbone` of the files in `name`, as `file.py:name`."
    )

    def subfolders(self, download: Callable[[str], Path]) -> list[str]:
        if (index := download("model_index.json")).is_file():  # a diffusers pipeline
            return [part for part in json.loads(index.read_bytes()) if not part.startswith("_")]
        return []


class PromptData(Section):
    train: OneSource = setting(..., "The training prompts: files, a folder, a pattern or a hub data set.")
    val: OneSource | None = setting(None, "The validation prompts.")
    test: OneSource | None = setting(
        None, "The test prompts, which are scored only before and after training."
    )
    columns: dict[str, str] = columns_setting()
    encoding: Encoding | None = encoding_setting()


class ClosenessSettings(RewardSettings):
    type: Literal["closeness"]
    steps: Count = setting(64, "The number of even steps that give the latents to compare with.")
    tolerance: Positive = setting(0.0123, "The score is exp(-MSE / tolerance).")


class _ModelReward(RewardSettings):
    model: ModelRef = setting(..., "The reward model: a hub id or a folder.")
    revision: str = setting(
        "main", "The branch, tag or commit of a hub model, which the first start pins to a commit."
    )
    trust_remote_code: bool = setting(False, "Whether to run the Python code that comes with the model.")
    batch_size: Count = setting(32, "The number of images in one forward pass.")


class ImageClassifierSettings(_ModelReward):
    type: Literal["classifier"]
    label: Natural | str | None = setting(
        None, "The label whose probability is the score; null takes each image's prompt for its label."
    )


class ClipSettings(_ModelReward):
    type: Literal["clip"]


class ImageRewardSettings(_ModelReward):
    weights_file: ClassVar[str] = "ImageReward.pt"

    type: Literal["image_reward"]
    model: ModelRef = setting(
        ModelRef("THUDM/ImageReward"), "The hub id or the folder that holds `ImageReward.pt`."
    )
    tokenizer: ModelRef = setting(
        ModelRef("google-bert/bert-base-uncased"), "The hub id or the folder of the model's tokenizer."
    )
    tokenizer_revision: str = setting(
        "main", "The branch, tag or commit of `tokenizer` on the hub, which the first start pins."
    )


ImageReward = Annotated[
    ClosenessSettings | ImageClassifierSettings | ClipSettings | ImageRewardSettings | PythonSettings,
    Field(discriminator="type"),
]


class DiffusionSampling(Section):
    """The guidance and the size of images. A setting that is None takes the backbone's own value."""

    guidance: NonNegative | None = setting(
        None, "The scale of classifier-free guidance, where 1 is none; null follows the backbone."
    )
    height: Count | None = setting(None, "The images' height in pixels; null follows the backbone.")
    width: Count | None = setting(None, "The images' width in pixels; null follows the backbone.")


class FixedSchedule(Section):
    """One schedule for all images, with which evaluation compares the learned one."""

    steps: Count | None = setting(None, "The number of even steps, before the shift.")
    shift: Positive = setting(1.0, "Each noise level s becomes shift * s / (1 + (shift - 1) * s).")
    sigmas: Annotated[list[Fraction], Field(min_length=1)] | None = setting(
        None, "The noise level after each step, in place of `steps` and `shift`."
    )

    @model_validator(mode="after")
    def _has_one_form(self) -> Self:
        if (self.steps is None) == (self.sigmas is None) or (self.sigmas and self.shift != 1):
            raise ValueError("give either steps, with a shift if you like, or sigmas")
        if any(after >= before for before, after in pairwise([1, *(self.sigmas or ())])):
            raise ValueError("sigmas must fall from below 1")
        return self

    def levels(self) -> list[float]:
        """Return the noise level after each step."""
        count = self.steps or 0
        even = (1 - step / count for step in range(1, count + 1))
        return self.sigmas or [self.shift * level / (1 + (self.shift - 1) * level) for level in even]


class DiffusionEvaluation(Section):
    fixed: FixedSchedule | None = setting(None, "A fixed schedule that is scored on the same noise too.")
    images_per_prompt: Count = setting(1, "The number of images that are scored for each prompt.")
    strips: Natural = setting(10, "The number of images that are shown step by step.")


class ScheduleSettings(Section):
    init_alpha: float = setting(1.5, "The starting value of the policy's first output, a.")
    init_beta: float = setting(0.5, "The starting value of the policy's second output, b.")
    relative: bool = setting(True, "Whether an action multiplies the noise level, or is subtracted from it.")
    prediction_type: Literal["alpha_beta", "mode_concentration"] = setting(
        "alpha_beta",
        "Whether a and b give the Beta distribution's two parameters, or its mode and concentration.",
    )
    max_inference_steps: Count = setting(28, "The most denoising steps for an image.")
    min_sigma: Annotated[float, Field(gt=0, lt=1, strict=True)] = setting(
        0.01, "An image is finished once its noise level is below this."
    )
    channels: Count = setting(128, "The width of the policy's network.")
    gamma: Fraction = setting(
        0.9, "The discount for each denoising step. A lower one gives up quality for fewer steps."
    )
    quality_shift: float = setting(0.0, "This is added to an image's quality before the discount.")
    kl_coef: NonNegative = setting(0.05, "The weight of the KL penalty against the reference schedule.")
    mean_kl: bool = setting(False, "Whether the KL is averaged over an image's steps, in place of summed.")
    k: Annotated[int, Field(ge=2, strict=True)] = setting(
        2, "The number of schedules sampled for each prompt."
    )
    epochs: Count = setting(4, "The number of passes over a step's samples.")
    minibatches: Count = setting(1, "The number of optimiser updates in each pass.")
    clip: Positive = setting(0.2, "The probability ratio is clipped at this distance from 1.")


class DiffusionJob(Job):
    may_be_exact: ClassVar[bool] = True
    may_shard: ClassVar[bool] = True

    model: BackboneSettings = BackboneSettings()
    data: PromptData = setting(..., "The data to train and evaluate on.")
    rewards: Annotated[list[ImageReward], Field(min_length=1)] = setting(
        ..., "The scores whose weighted sum is an image's quality."
    )
    metrics: list[ImageReward] = setting([], "Further scores of images, which only evaluation computes.")
    sampling: DiffusionSampling = setting(DiffusionSampling(), "How images are sampled.")
    evaluation: DiffusionEvaluation = setting(
        DiffusionEvaluation(), "How many images evaluation scores and shows."
    )
    algorithm: ScheduleSettings = setting(ScheduleSettings(), "The method's own hyperparameters.")
    optimizer: OptimizerSettings = OptimizerSettings(
        lr=1e-6, betas=(0.9, 0.99), eps=1e-5, schedule="constant"
    )
    train: TrainSettings = TrainSettings()

    @model_validator(mode="after")
    def _sections_agree(self) -> Self:
        if self.first and self.first.method != "flow":
            raise ValueError(f"`first` must make a backbone, which `flow` does and `{self.first.method}` not")
        if not (self.first or self.model.name):
            raise ValueError("name a backbone as model.name, or train one with `first: flow`")
        if self.first and self.model.loader:
            raise ValueError("model.loader has no effect after `first`, whose export rlk reads by itself")
        if weighted := [each.name or each.default_name() for each in self.metrics if each.weight != 1]:
            raise ValueError(f"metrics: '{weighted[0]}' has a weight, which only a reward takes")
        if self.metrics and not self.eval_splits():
            raise ValueError("metrics have no effect without data.val or data.test")
        episodes = self.train.batch_size * self.algorithm.k
        if self.algorithm.minibatches > episodes:
            raise ValueError(f"algorithm.minibatches is above the {episodes} images of a step")
        return self

    def eval_splits(self) -> list[str]:
        return [split for split in ("val", "test") if getattr(self.data, split)]

    def read_split(self, split: str) -> list[Row]:
        rows = read_rows(getattr(self.data, split), self.data.columns, "prompt", encoding=self.data.encoding)
        return as_prompts(rows)

    def read_data(self) -> dict[str, list[Row]]:
        _require("diffusion", "PIL", "matplotlib")
        here = (split for split in ("train", *self.eval_splits()) if is_here(getattr(self.data, split)))
        data = {split: self.read_split(split) for split in here}
        classes = self._classes()
        for rows in data.values() if classes else ():
            check_classes(rows, classes)
        return data

    def inputs_to_evaluate(self, split: str) -> tuple[str, ...]:
        return (*super().inputs_to_evaluate(split), "metrics")

    def export_traits(self) -> ExportTraits:
        return ExportTraits(loading_needs_base=not self.first)

    def _classes(self) -> list[str]:
        """Return the only prompts that the backbone knows, or [] if it reads any text or is not here yet."""
        first: Any = self.first
        if first:
            is_known = not first.model.name and is_here(first.data.train)
            return classes_of(first.read_split("train")) if is_known else []
        assert self.model.name
        if self.model.loader:
            return []
        folder = refs.local_path(self.model.name)
        if folder and is_flow_export(folder):
            return list(flow_config(folder)["classes"])
        if folder:
            check_pipeline(folder)
        if not refs.is_remote(self.model.name):
            require("diffusers", "diffusion", "a Stable Diffusion 3 backbone")
        return []


def images_in(folder: Path) -> list[Row]:
    """Return a row for each image in a folder. Its prompt is its subfolder's name, and `where` its file."""
    from PIL import Image

    if not folder.is_dir():
        raise InputError(f"{folder}: expected a folder of images, with a subfolder for each class")
    rows = []
    for file in refs.files_under(folder):
        if file.suffix.lower() in _SUFFIXES:
            try:
                with Image.open(file) as image:
                    image.draft(None, (1, 1))  # a JPEG is then read whole at an eighth of its size
                    image.load()
            except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
                raise InputError(f"{file}: not a readable image ({error})") from None
            name = file.relative_to(folder)
            label = name.parts[0] if len(name.parts) > 1 else ONLY_CLASS
            rows.append(Row({"prompt": label, "image": name.as_posix()}, str(file)))
    if not rows:
        raise InputError(f"{folder}: holds no file ending in {', '.join(_SUFFIXES)}")
    return rows


def digits(split: str) -> list[Row]:
    from sklearn.datasets import load_digits

    return [
        Row({"prompt": str(label), "digit": number}, f"digit {number} of scikit-learn")
        for number, label in enumerate(load_digits().target)
        if (number % 10 == 0) == (split == "val")
    ]


def classes_of(rows: Sequence[Row]) -> list[str]:
    return sorted({row["prompt"] for row in rows})


def as_prompts(given: Sequence[Mapping[str, Any]]) -> list[Row]:
    rows = [Row(row, getattr(row, "where", f"prompt {number}")) for number, row in enumerate(given, 1)]
    for row in rows:
        prompt = row.need("prompt")
        if type(prompt) is int:  # a class such as 7, in JSON
            row["prompt"] = prompt = str(prompt)
        if not isinstance(prompt, str) or not prompt.strip():
            raise row.error(f"the prompt is {prompt!r:.40}; it must be some text")
        row["prompt"] = prompt.strip()
    return rows


def check_classes(rows: Sequence[Row], classes: Sequence[str]) -> None:
    known = set(classes)
    for row in rows:
        if row["prompt"] not in known:
            raise row.error(f"the model has no class {row['prompt']!r:.60}; {suggest(row['prompt'], known)}")


def flow_config(folder: Path) -> dict[str, Any]:
    config = files.read_json(folder / "config.json")
    files.check_format(config, 1, folder / "config.json")
    return config


def is_flow_export(folder: Path) -> bool:
    return files.read_json(folder / "config.json").get("model_type") == FLOW_TYPE


def check_pipeline(folder: Path) -> dict[str, Any]:
    """Return a folder's model_index.json, or raise `InputError` if it is not of Stable Diffusion 3."""
    index = files.read_json(folder / "model_index.json")
    if index.get("_class_name") != PIPELINE_TYPE:
        found = f"a {index['_class_name']}" if "_class_name" in index else "no model_index.json"
        raise InputError(
            f"model.name: a backbone is a {PIPELINE_TYPE} or the export of a `flow` job, "
            f"but {folder} has {found}"
        )
    return index
