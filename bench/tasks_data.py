"""Rendered text, and the inputs of the OCR and detection models."""

import random
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from catalog import SHARED
from PIL import Image, ImageDraw, ImageFilter, ImageFont

# From Debian's fonts-dejavu-core and fonts-liberation.
FONT_NAMES = ["DejaVuSans", "DejaVuSerif", "DejaVuSans-Bold", "LiberationSans-Regular", "LiberationSerif-Regular"]
FONTS = [next(Path("/usr/share/fonts").rglob(f"{name}.ttf")) for name in FONT_NAMES]


def phrases(part: str, generator: random.Random, longest: int) -> Iterator[str]:
    """Runs of words from WikiText-2, without end."""
    text = (SHARED / "data/wikitext-2" / f"{part}.txt").read_text()
    words = [word for word in text.split() if word.isascii() and word.isalnum()]
    while True:
        start = generator.randrange(len(words) - longest)
        yield " ".join(words[start : start + generator.randint(2, longest)])


def colour(generator: random.Random, low: int, high: int) -> tuple[int, int, int]:
    return generator.randint(low, high), generator.randint(low, high), generator.randint(low, high)


def scanned(image: Image.Image, generator: random.Random) -> Image.Image:
    pixels = np.asarray(image.filter(ImageFilter.GaussianBlur(generator.uniform(0, 0.8))))
    noise = np.random.default_rng(generator.randrange(1 << 30)).normal(0, generator.uniform(0, 5), pixels.shape)
    return Image.fromarray(np.clip(pixels + noise, 0, 255).astype(np.uint8))


def rendered_lines(part: str, count: int) -> Iterator[tuple[str, Image.Image]]:
    generator = random.Random(part)
    for _, text in zip(range(count), phrases(part, generator, 4), strict=False):
        font = ImageFont.truetype(generator.choice(FONTS), generator.randint(16, 36))
        _, _, right, bottom = map(int, font.getbbox(text + "g"))
        image = Image.new("RGB", (right + 4, bottom + 6), colour(generator, 190, 255))
        ImageDraw.Draw(image).text((6, 1), text, colour(generator, 0, 80), font)
        yield text, scanned(image, generator)


def rendered_pages(part: str, count: int, width: int, height: int) -> Iterator[Image.Image]:
    generator = random.Random(f"{part} {width}")
    texts = phrases(part, generator, 6)
    for _ in range(count):
        image = Image.new("RGB", (width, height), colour(generator, 190, 255))
        top = 10
        while top < height - 50:
            size = generator.randint(12, 34)
            font = ImageFont.truetype(generator.choice(FONTS), size)
            position = (generator.randint(5, width // 2), top)
            ImageDraw.Draw(image).text(position, next(texts), colour(generator, 0, 80), font)
            top += int(size * generator.uniform(1.4, 2.4))
        yield scanned(image, generator)


def as_input(image: Image.Image, width: int, height: int, mean: object, std: object) -> np.ndarray:
    """All three models take BGR."""
    pixels = np.asarray(image.convert("RGB").resize((width, height), Image.Resampling.BILINEAR))[..., ::-1] / 255
    return np.ascontiguousarray(((pixels - np.array(mean)) / np.array(std)).transpose(2, 0, 1)[None], np.float32)


def line_input(image: Image.Image) -> np.ndarray:
    return as_input(image, max(16, round(image.width * 48 / image.height / 8) * 8), 48, 0.5, 0.5)


def page_input(image: Image.Image) -> np.ndarray:
    width, height = (max(32, round(side / 32) * 32) for side in image.size)
    return as_input(image, width, height, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))


def photo_input(path: Path) -> np.ndarray:
    return as_input(Image.open(path), 352, 352, 0, 1)
