"""Find and check images, prompts and backbone folders, without torch."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from trainer.data.rows import Row
from trainer.errors import InputError, suggest
from trainer.runs import files
from trainer.spec import refs

FLOW_TYPE = "rlk-flow"
PIPELINE_TYPE = "StableDiffusion3Pipeline"
ONLY_CLASS = "image"
_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".bmp", ".gif", ".tif", ".tiff")


def images_in(folder: Path) -> list[Row]:
    """An image's class is the name of the subfolder that holds it. A row's `where` is its file."""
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
    """The pipeline's index."""
    index = files.read_json(folder / "model_index.json")
    if index.get("_class_name") != PIPELINE_TYPE:
        found = f"a {index['_class_name']}" if "_class_name" in index else "no model_index.json"
        raise InputError(
            f"model.name: a backbone is a {PIPELINE_TYPE} or the export of a `flow` job, "
            f"but {folder} has {found}"
        )
    return index
