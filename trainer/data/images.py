"""The images of rows and of tools' results. Each goes by the hash of its file, and is decoded on demand."""

import base64
import binascii
import hashlib
import io
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar
from weakref import WeakValueDictionary

from trainer.data.retries import retried
from trainer.errors import InputError, first_line

if TYPE_CHECKING:
    import PIL.Image

MAX_BYTES, MAX_PIXELS = 2**26, 2**26
# Pillow knows further formats, for some of which it would run another program.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")
_DATA_URL = re.compile(r"data:image/[\w.+-]+;base64,")
_BARE_BASE64 = ("iVBORw0KGgo", "/9j/", "UklGR", "R0lGOD")  # how a PNG, a JPEG, a WebP and a GIF begin
_ORIENTATION, _TURNED = 274, (5, 6, 7, 8)  # EXIF's tag, and the values at which the sides change places
_THUMBNAIL = (160, 160)

Size = tuple[int, int]


class Image(str):
    """An image's name, `sha256:HASH`, with its `size` and the means to read it.

    As text it is only that name, so no pixel reaches a record or another rank by accident. A process has one
    such object for each image that it holds.
    """

    _known: ClassVar["WeakValueDictionary[str, Image]"] = WeakValueDictionary()
    any_was_read: ClassVar[bool] = False  # in this process. Until then, nothing need be searched for one
    size: Size  # its width and height, once it is upright
    _source: Path | bytes | None = None

    @classmethod
    def of(cls, given: Any, locate: Callable[[str], Path] = Path) -> "Image":
        """Take a path, bytes, a data URL, a Pillow image or a mapping with one. No pixel is decoded."""
        if isinstance(given, Image):
            return given
        source = _source_of(given, locate)
        name, size = _measure_file(source, _stamp(source)) if isinstance(source, Path) else _measure(source)
        image = cls.named(name, size)
        if not isinstance(image._source, bytes):
            image._source = source
        return image

    @classmethod
    def named(cls, name: str, size: Size) -> "Image":
        """Return the image of a name. If this process has not met it, it has no pixels until `of` does."""
        image = cls._known.setdefault(name, cls(name))
        image.size, Image.any_was_read = size, True
        return image

    @classmethod
    def by_name(cls, name: object) -> "Image | None":
        """Return the image of a name, if this process holds it."""
        return cls._known.get(name) if isinstance(name, str) else None

    def __reduce__(self) -> tuple[Any, ...]:
        return Image.named, (str(self), self.size)

    @property
    def has_pixels(self) -> bool:
        """Whether this process can read it."""
        return self._source is not None

    def content(self) -> bytes:
        """Return the bytes of its file, or raise if those are no longer the ones that were hashed."""
        assert self._source is not None, f"{self} is on another rank"
        if isinstance(self._source, bytes):
            return self._source
        if _name_of(content := _read(self._source)) != self:
            raise InputError(f"{self._source}: the image has changed since it was first read; restore it")
        return content

    def open(self) -> "PIL.Image.Image":
        """Decode it, and turn it upright. Its colours stay as they are, for a processor to convert."""
        from PIL import ImageOps

        with _opened(self.content(), self._source) as stored:
            return ImageOps.exif_transpose(stored)

    def url(self) -> str:
        """Return its file as a data URL."""
        with _opened(content := self.content(), self._source) as stored:
            return _as_url(content, str(stored.format))

    def upright_url(self) -> str:
        """Return a data URL for a program that may ignore EXIF's rotation."""
        with _opened(content := self.content(), self._source) as stored:
            if stored.getexif().get(_ORIENTATION, 1) == 1:
                return _as_url(content, str(stored.format))
        return _as_url(_as_png(self.open()), "png")

    def thumbnail(self) -> bytes:
        """Return a small JPEG of it, on white."""
        import PIL.Image

        small, file = self.open().convert("RGBA"), io.BytesIO()
        small.thumbnail(_THUMBNAIL)
        white = PIL.Image.new("RGBA", small.size, "white")
        PIL.Image.alpha_composite(white, small).convert("RGB").save(file, "JPEG")
        return file.getvalue()


def is_inline(text: str) -> bool:
    """Say whether a text holds an image itself, in base64."""
    return bool(_DATA_URL.match(text)) or text.startswith(_BARE_BASE64)


def is_pillow(value: Any) -> bool:
    """Say whether a value is a Pillow image, without importing that library."""
    return any(kind.__module__ == "PIL.Image" for kind in type(value).__mro__)


def images_in(value: Any) -> Iterator[Image]:
    """Yield the images in a row, a chat or a record, also those of a part that holds only their name."""
    if isinstance(value, Image):
        yield value
    elif isinstance(value, Mapping):
        if value.get("type") == "image" and (image := Image.by_name(value.get("image"))):
            yield image
        else:
            yield from images_in(list(value.values()))
    elif isinstance(value, list):
        for each in value:
            yield from () if isinstance(each, int) else images_in(each)


def map_images(value: Any, change: Callable[[Image], Any]) -> Any:
    """Return a copy of a row or a chat with each image replaced. Without any, that is the value itself."""
    if not Image.any_was_read:
        return value
    if isinstance(value, dict):
        return {key: map_images(each, change) for key, each in value.items()}
    if isinstance(value, list):
        return [map_images(each, change) for each in value]
    return change(value) if isinstance(value, Image) else value


def _source_of(given: Any, locate: Callable[[str], Path]) -> Path | bytes:
    if isinstance(given, Mapping):  # as `datasets`, verl, OpenAI and Anthropic have them
        keys = ("bytes", "image", "image_url", "source", "url", "path", "base64", "data")
        return _source_of(next((given[key] for key in keys if given.get(key)), None), locate)
    if isinstance(given, bytes | bytearray):
        return bytes(given)
    if is_pillow(given):
        return _as_png(given)
    if isinstance(given, str) and (is_inline(given) or len(given) > 4096):
        try:
            return base64.b64decode(given.rpartition(",")[2])
        except (binascii.Error, ValueError):
            raise InputError("the image is not valid base64") from None
    if isinstance(given, str) and re.match(r"(?!file:)\w+://", given):
        raise InputError(f"rlk fetches no URL, such as {given:.60}; download the image, and give its file")
    if isinstance(given, str | Path) and given:
        return locate(str(given).removeprefix("file://")).absolute()
    raise InputError(f"{given!r:.60} is no image; give a path, bytes, a data URL or a Pillow image")


def _as_png(image: "PIL.Image.Image") -> bytes:
    from PIL import ImageOps

    upright, file = ImageOps.exif_transpose(image), io.BytesIO()
    is_known = upright.mode in ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")
    (upright if is_known else upright.convert("RGB")).save(file, "PNG", compress_level=1)
    return file.getvalue()


def _as_url(content: bytes, kind: str) -> str:
    return f"data:image/{kind.lower()};base64,{base64.b64encode(content).decode()}"


def _name_of(content: bytes) -> str:
    return f"sha256:{hashlib.sha256(content).hexdigest()}"


def _stamp(path: Path) -> tuple[int, ...]:
    if not os.path.isfile(path):  # noqa: PTH113  # pathlib raises if the text is too long for a name
        raise InputError(f"no such image: {path!s:.300}")
    if (found := path.stat()).st_size > MAX_BYTES:
        raise InputError(f"{path} has over {MAX_BYTES >> 20} MiB; scale it down")
    return found.st_ino, found.st_size, found.st_ctime_ns


def _read(path: Path) -> bytes:
    try:
        return retried(path.read_bytes)
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}") from None


@lru_cache(2**20)  # the rows of a large file are read several times
def _measure_file(path: Path, stamp: tuple[int, ...]) -> tuple[str, Size]:
    return _measure(_read(path), path)


def _measure(content: bytes, path: Path | None = None) -> tuple[str, Size]:
    if len(content) > MAX_BYTES:
        raise InputError(f"the image has over {MAX_BYTES >> 20} MiB; scale it down")
    with _opened(content, path) as stored:
        # For a PNG, `getexif` would decode all pixels to look behind them.
        is_plain = stored.format == "PNG" and not re.search(b"eXIf|[Ee]xif|tiff:Orientation", content)
        is_turned = not is_plain and stored.getexif().get(_ORIENTATION) in _TURNED
        return _name_of(content), (stored.height, stored.width) if is_turned else stored.size


@contextmanager
def _opened(content: bytes, source: object) -> Iterator["PIL.Image.Image"]:
    import PIL.Image

    called = str(source) if isinstance(source, Path) else "the image"
    too_large = InputError(f"{called} has over {MAX_PIXELS:,} pixels; scale it down")
    try:
        stored = PIL.Image.open(io.BytesIO(content), formats=_FORMATS)
        if stored.width * stored.height > MAX_PIXELS:
            raise too_large
        yield stored
    except PIL.Image.DecompressionBombError:
        raise too_large from None
    except PIL.UnidentifiedImageError:
        raise InputError(f"{called} is damaged, or in none of the formats {', '.join(_FORMATS)}") from None
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise InputError(f"{called} is damaged: {first_line(error)}") from None
