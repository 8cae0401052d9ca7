"""bitfold's own Python package, measured as the peers are."""

from collections.abc import Callable
from pathlib import Path

import bitfold
import numpy as np
from catalog import Model
from samples import Sample, Samples

VERSION = bitfold.__version__


def prepare(model: Model, variant: str, source: Path, folder: Path) -> None:
    if variant == "fp32":
        bitfold.convert(source, folder / "model.bfm")
    else:
        bitfold.quantize(source, folder / "model.bfm", calibration=Samples(model, model.calibration))


def load(model: Model, variant: str, folder: Path, threads: int, exact: bool) -> Callable[[Sample], np.ndarray]:
    bitfold.set_threads(threads)
    runnable = bitfold.Model(folder / "model.bfm")
    return lambda sample: next(iter(runnable.run(sample).values()))
