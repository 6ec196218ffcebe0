"""Pictures of coloured shapes, with the question of how many there are. Only the picture gives the answer."""

import io
import random

from PIL import Image, ImageDraw

from rollgrove.data.builtin.arithmetic import Rows

_NUM_ROWS = {"train": 320, "test": 120}
_COUNTS = (1, 2, 3, 4, 5, 6)
_COLOURS = ("red", "blue", "green", "orange", "purple", "black")
_PIXELS = 256
_CELLS_PER_SIDE = 3


def shapes(split: str) -> Rows:
    """Return rows in which each count is equally common."""
    rng = random.Random(split)
    counts = [_COUNTS[index % len(_COUNTS)] for index in range(_NUM_ROWS[split])]
    question = "How many shapes are in the picture? Answer with a digit."
    return [{"prompt": question, "image": _picture(count, rng), "answer": str(count)} for count in counts]


def shapes_with_shuffled_images(split: str) -> Rows:
    """Return the same rows with their pictures shuffled. A model that does well on them doesn't use the pictures."""
    rows = shapes(split)
    pictures = random.Random(0).sample([row["image"] for row in rows], len(rows))
    return [row | {"image": picture} for row, picture in zip(rows, pictures, strict=True)]


def _picture(count: int, rng: random.Random) -> bytes:
    """Return a PNG file with `count` shapes. Each is in another cell of a grid, so that none hides another."""
    image = Image.new("RGB", (_PIXELS, _PIXELS), "white")
    draw = ImageDraw.Draw(image)
    cell = _PIXELS // _CELLS_PER_SIDE
    for index in rng.sample(range(_CELLS_PER_SIDE**2), count):
        size = rng.randint(cell // 2, cell * 3 // 4)
        left = index % _CELLS_PER_SIDE * cell + rng.randint(4, cell - size - 4)
        top = index // _CELLS_PER_SIDE * cell + rng.randint(4, cell - size - 4)
        draw_shape = rng.choice([draw.ellipse, draw.rectangle])
        draw_shape((left, top, left + size, top + size), fill=rng.choice(_COLOURS))
    encoded = io.BytesIO()
    image.save(encoded, "PNG")
    return encoded.getvalue()
