"""Draw the images and write the rows of the template `vision`: `python draw.py`."""

import json
import random
from pathlib import Path

from PIL import Image, ImageDraw

HERE = Path(__file__).parent
COLOURS = {"red": (220, 30, 30), "green": (30, 170, 50), "blue": (30, 60, 220), "yellow": (245, 220, 30)}
# It is the same in every row, so only the image can tell the answer.
PROMPT = "Name a color. Answer with one word."

if __name__ == "__main__":
    rng = random.Random(0)
    for split in ("train", "val"):
        rows = []
        for number, colour in enumerate(list(COLOURS) * 6):
            image, side = Image.new("RGB", (96, 96), "white"), rng.randint(24, 44)
            x, y, pen = rng.randint(0, 95 - side), rng.randint(0, 95 - side), ImageDraw.Draw(image)
            rng.choice([pen.ellipse, pen.rectangle])((x, y, x + side, y + side), COLOURS[colour])
            image.save(HERE / (name := f"images/{split}-{number:02d}.png"), optimize=True)
            rows.append(json.dumps({"prompt": PROMPT, "image": name, "colour": colour}) + "\n")
        (HERE / f"{split}.jsonl").write_text("".join(rows))
