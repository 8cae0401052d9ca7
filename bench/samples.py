"""Reads a model's samples for the peers, prepared as bitfold's command line prepares them."""

import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from catalog import CACHE, Images, Model
from PIL import Image

Sample = dict[str, np.ndarray]


def tensor_names(model: Model) -> dict[str, list[str]]:
    """The model's "inputs" and "outputs", as source.py noted them."""
    names: dict[str, list[str]] = json.loads((CACHE / "converted" / model.name / "names.json").read_text())
    return names


def read_image(path: Path, images: Images) -> np.ndarray:
    picture = Image.open(path).convert("RGB").resize((images.width, images.height), Image.Resampling.BILINEAR)
    pixels = np.asarray(picture, np.float32)[..., :: -1 if images.bgr else 1]
    scaled = (pixels - np.array(images.mean, np.float32)) / np.array(images.std, np.float32)
    return np.ascontiguousarray(scaled.transpose(2, 0, 1)[None])


class Samples:
    """A folder of images or of one-sample .npz files, or one .npz with a sample in each row. Read on demand."""

    def __init__(self, model: Model, source: Path | None, limit: int | None = None) -> None:
        assert source, f"{model.name} has no such data"
        self.images = model.images
        self.inputs = tensor_names(model)["inputs"]
        self.source = source
        self.rows = {} if source.is_dir() else dict(np.load(source))
        if self.rows:
            names = [str(row) for row in range(len(self.rows[self.inputs[0]]))]
        else:
            names = sorted(path.name for path in source.iterdir() if path.suffix != ".md")
        count = min(limit or len(names), len(names))
        self.names = [names[index * len(names) // count] for index in range(count)]

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, index: int) -> Sample:
        name = self.names[index]
        if self.rows:
            return {key: self.rows[key][int(name)][None] for key in self.inputs}
        if self.images and not name.endswith(".npz"):
            return {self.inputs[0]: read_image(self.source / name, self.images)}
        return dict(np.load(self.source / name))

    def __iter__(self) -> Iterator[Sample]:
        return (self[index] for index in range(len(self)))


def timing_sample(model: Model) -> Sample:
    return Samples(model, model.calibration if model.images else model.timing)[0]
