"""Draw an evaluation's images and schedules as PNG files in memory."""

import io
import math
from collections.abc import Mapping, Sequence

from more_itertools import sliced
from PIL import Image, ImageOps

GRID_IMAGES = 100
_SMALLEST, _LARGEST, _GAP = 48, 256, 2


def png(image: Image.Image) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, "PNG")
    return buffer.getvalue()


def thumbnail(image: Image.Image) -> Image.Image:
    side = max(image.size)
    if side > _LARGEST:
        return ImageOps.contain(image, (_LARGEST, _LARGEST), Image.Resampling.LANCZOS)
    return ImageOps.scale(image, math.ceil(_SMALLEST / side), Image.Resampling.NEAREST)


def rows_of(rows: Sequence[Sequence[Image.Image]]) -> bytes:
    """Return a PNG of images of one size, laid out in these rows."""
    width, height = (side + _GAP for side in rows[0][0].size)
    sheet = Image.new("RGB", (max(map(len, rows)) * width - _GAP, len(rows) * height - _GAP), "white")
    for y, row in enumerate(rows):
        for x, image in enumerate(row):
            sheet.paste(image, (x * width, y * height))
    return png(sheet)


def grid(images: Sequence[Image.Image]) -> bytes:
    columns = math.ceil(math.sqrt(len(images)))
    return rows_of(list(sliced(images, columns)))


def curves(panels: Mapping[str, Sequence[Sequence[float]]]) -> bytes:
    """Return a PNG with a panel for each quantity, and in it a line for each image over its steps."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(3 * len(panels), 2.8), dpi=90)
    figure.subplots_adjust(left=0.04, right=0.99, bottom=0.17, wspace=0.25)
    for axes, (title, lines) in zip(figure.subplots(1, len(panels)), panels.items(), strict=True):
        for line in lines:
            axes.plot(range(1, len(line) + 1), line, marker=".", linewidth=0.8)
        axes.set(title=title, xlabel="step")
        axes.locator_params("x", integer=True, nbins=5)
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png")
    return buffer.getvalue()
