"""Put a row's images into its chats, from the layouts of TRL, verl and OpenAI.

In rlk's own layout, a message's content is a list of parts, and an image is `{"type": "image", "image": I}`.
"""

import mimetypes
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

from more_itertools import always_iterable, chunked

from trainer.data.images import Image, images_in, is_inline
from trainer.data.rows import Row
from trainer.errors import InputError
from trainer.text.config.prompts import Message, is_image_part

R = TypeVar("R")
Locate = Callable[[str], Path]  # finds the file that a row's path stands for
MARKER = "<image>"  # where verl and LLaVA have an image in a text
COLUMNS = ("images", "image")
_CHATS = ("prompt", "messages", "completion", "chosen", "rejected")


class UnsuitedModelError(InputError):
    """A job has images, and its model or the settings of that model's processor rule them out."""


def within(folder: str | None) -> Locate:
    """Return the way to find a job's image files, which must lie in the folder that its lock has hashed."""

    def locate(given: str) -> Path:
        if folder is None:
            raise InputError(
                f"names the image file {given!r:.100}; set data.image_folder to the folder of the images, so "
                "that they are locked and go to the cluster with the job"
            )
        # The folder has other parents in a run and on a cluster, so a path's start may be skipped.
        root, parts = Path(folder), PurePosixPath(given).parts
        starts = [0, *(n + 1 for n, each in enumerate(parts) if each == root.name)]
        inside = [parts[n:] for n in starts if not any(each[0] in "./" for each in parts[n:])]
        files = (root.joinpath(*each) for each in inside)
        if found := next((each for each in files if os.path.isfile(each)), None):  # noqa: PTH113
            return found
        raise InputError(f"no such image in data.image_folder ({root}): {given:.200}")

    return locate


def part_of(image: Image) -> dict[str, Any]:
    """Return an image as a part of a message."""
    return {"type": "image", "image": image}


def as_parts(content: Any) -> list[Any]:
    """Return a message's content as a list of parts."""
    return content if isinstance(content, list) else [{"type": "text", "text": content}] * bool(content)


def with_loaded_parts(value: Any) -> Any:
    """Return what a journal has of some messages, with an `Image` in the place of each data URL."""
    if is_image_part(value):
        return part_of(Image.of(value))
    if isinstance(value, list):
        return list(map(with_loaded_parts, value))
    if not isinstance(value, dict):
        return value
    return value | {"content": with_loaded_parts(value["content"])} if "content" in value else value


def in_openais_form(value: Any) -> Any:
    """Return a row as an agent can send it on: each image is a data URL, and each part an `image_url`."""
    if not Image.any_was_read:
        return value
    if is_image_part(value) and isinstance(value.get("image"), Image):
        return {"type": "image_url", "image_url": {"url": value["image"].url()}}
    if isinstance(value, dict):
        return {key: in_openais_form(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(in_openais_form, value))
    return value.url() if isinstance(value, Image) else value


def with_images(row: Row, locate: Locate) -> Row:
    """Return a row whose images are `Image`s, in its columns and at their places in its chats."""
    has_parts = any(is_image_part(part) for column in _CHATS for part in _parts_in(row.get(column)))
    column = next((each for each in COLUMNS if _holds_images(row, each, has_parts)), None)
    if not (column or has_parts):
        return row
    try:
        images = [Image.of(each, locate) for each in _listed(row[column])] if column else []
        found: dict[str, Any] = _placed(row, images, locate)
    except InputError as error:
        raise row.error(str(error)) from None
    if column:
        found[column] = images if isinstance(row[column], list) else images[0]
    return Row(row | found, row.where)


def first_with_an_image(rows: Sequence[R]) -> R | None:
    """Return the first row that has an image, if any has. The rows must have been read once already."""
    return next((row for row in rows if any(images_in(row))), None) if Image.any_was_read else None


def refuse_damaged_images(rows: Sequence[Row]) -> None:
    """Decode every image of some rows, and raise at the first row with one that is cut short or garbled."""

    def decode(row: Row) -> None:
        try:
            for image in set(images_in(row)):
                image.open()
        except InputError as error:
            raise row.error(str(error)) from None

    with ThreadPoolExecutor() as pool:
        for some in chunked(rows, 256):
            list(pool.map(decode, some))


def _listed(value: Any) -> list[Any]:
    return [each for each in always_iterable(value, base_type=(str, bytes, dict)) if each not in (None, "")]


def _parts_in(chat: Any) -> Iterator[Any]:
    for message in chat if isinstance(chat, list) else ():
        if isinstance(message, dict) and isinstance(message.get("content"), list):
            yield from message["content"]


def _holds_images(row: Row, column: str, has_parts: bool) -> bool:
    """Say whether a column has pixels or their files. One that names a container's image does not."""
    for each in _listed(row.get(column)):
        if not isinstance(each, str | int | float) or has_parts:
            return True
        if is_inline(str(each)) or (mimetypes.guess_type(str(each))[0] or "").startswith("image/"):
            return True
        if str(each).lower().endswith(".webp") or MARKER in str([row.get(name) for name in _CHATS]):
            return True
    return False


def _placed(row: Row, images: Sequence[Image], locate: Locate) -> dict[str, list[Message]]:
    """Return the row's chats with its images. An answer's places take those that the prompt has left."""
    chats = {name: row[name] for name in _CHATS if _is_chat(row.get(name))}
    if isinstance(row.get("prompt"), str):
        chats = {"prompt": [{"role": "user", "content": row["prompt"]}]} | chats
    if not chats and row.get("text") is not None:
        raise InputError("has images, which need a `prompt` or `messages` and not a bare `text`")
    if images and not any(_places(chat) for chat in chats.values()):
        chats = {name: list(map(_split_at_markers, chat)) for name, chat in chats.items()}
    is_whole = {name: name in _CHATS[:2] or chat[0]["role"] == "system" for name, chat in chats.items()}
    is_whole |= {name: True for name in _CHATS[3:] if name in chats and chats[name][0]["role"] == "user"}
    if not any(_places(chat) for chat in chats.values()):
        chats |= {name: _opened_with(chat, len(images)) for name, chat in chats.items() if is_whole[name]}
    places, found = {name: _places(chat) for name, chat in chats.items()}, {}
    starts = {name: 0 if is_whole[name] else places.get("prompt", 0) for name in chats}
    if chats and (most := max(starts[name] + places[name] for name in chats)) != len(images):
        raise InputError(f"has {len(images)} images, but its messages have places for {most}")
    for name, chat in chats.items():
        waiting = iter(images[starts[name] :])
        found[name] = [_filled(message, waiting, locate) for message in chat]
    return found


def _is_chat(value: Any) -> bool:
    return bool(value) and isinstance(value, list) and all(isinstance(m, dict) and "role" in m for m in value)


def _is_a_place(part: Any) -> bool:
    return is_image_part(part) and not any(part[key] for key in part.keys() - {"type", "index"})


def _places(chat: list[Message]) -> int:
    return sum(map(_is_a_place, _parts_in(chat)))


def _split_at_markers(message: Message) -> Message:
    if message["role"] == "assistant" or MARKER not in str(message.get("content")):
        return message
    parts: list[Any] = []
    for part in as_parts(message["content"]):
        if not (isinstance(part, dict) and isinstance(part.get("text"), str)):
            parts.append(part)
            continue
        first, *others = part["text"].split(MARKER)
        parts += as_parts(first)
        parts += (each for text in others for each in ({"type": "image"}, *as_parts(text)))
    return message | {"content": parts}


def _opened_with(chat: list[Message], count: int) -> list[Message]:
    """Return a chat with places for some images before the text of its first user's message, as in TRL."""
    first = next((n for n, each in enumerate(chat) if each["role"] == "user"), None)
    if first is None or not count:
        return chat
    content = [{"type": "image"}] * count + as_parts(chat[first].get("content"))
    return [*chat[:first], chat[first] | {"content": content}, *chat[first + 1 :]]


def _filled(message: Message, waiting: Iterator[Image], locate: Locate) -> Message:
    if not any(map(is_image_part, _parts_in([message]))):
        return message
    if message["role"] == "assistant":
        raise InputError("has an image in an answer of the assistant, who writes only text")

    def filled(part: Any) -> Any:
        if not is_image_part(part):
            return part
        return part_of(next(waiting) if _is_a_place(part) else Image.of(part, locate))

    return message | {"content": list(map(filled, message["content"]))}
