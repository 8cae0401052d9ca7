"""Quantizes neural networks and proves the accuracy kept.

Keyword options are those of the command line, with underscores for dashes: `bits=4`, `max_top1_drop=0.5`,
`mean=(123.7, 116.3, 103.5)`, `report=["report.html"]`, `input_shape={"x": (1, 3, 224, 224)}`.
"""

import json
import logging
import operator
import os
import tempfile
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, SupportsIndex

import numpy as np
from numpy.typing import NDArray

from . import _core
from ._core import InputError
from ._samples import Data, PathLike, Sample, gather, named_arrays

__all__ = ["Data", "GateMissed", "InputError", "Metric", "Model", "Result", "Sample"]
__all__ += ["compare", "convert", "quantize", "set_threads"]
__version__ = _core.version

Outputs = dict[str, NDArray[Any]]
# Given each sample's outputs from the reference, then from the candidate. `min_metric` and `max_metric` gate it.
Metric = Callable[[list[Outputs], list[Outputs]], float]
Labels = PathLike | Iterable[SupportsIndex]


@dataclass(frozen=True)
class Result:
    """Printing it gives the command line's summary."""

    passed: bool
    summary: str = field(repr=False)
    report: dict[str, Any] = field(repr=False)  # as in a .json report

    def __str__(self) -> str:
        return self.summary


class GateMissed(Exception):
    """A gate was missed or the model collapsed. Reports were written, but no model."""

    def __init__(self, result: Result) -> None:
        super().__init__(result)
        self.result = result


def _to_json(options: dict[str, Any]) -> str:
    def plain(value: Any) -> Any:
        return value.tolist() if isinstance(value, np.ndarray | np.generic) else os.fspath(value)

    return json.dumps({key: value for key, value in options.items() if value is not None}, default=plain)


def _run(command: str, options: dict[str, Any], check: bool, metric: Metric | str | None = None) -> Result:
    if isinstance(metric, str):
        options["metric"], metric = metric, None
    label_values: list[int] = []
    if not isinstance(options.get("labels"), str | os.PathLike | None):
        label_values = [operator.index(label) for label in options.pop("labels")]
    data_key = "eval" if command == "quantize" else "data"
    with tempfile.TemporaryDirectory(prefix="bitfold-") as scratch:
        options["calibration"], calibration = gather(options.get("calibration"), Path(scratch, "calibration"))
        options[data_key], data = gather(options.get(data_key), Path(scratch, "evaluation"))
        log = logging.getLogger("bitfold").info
        passed, text, report = _core.run_job(command, _to_json(options), calibration, data, label_values, metric, log)
    result = Result(passed, text, json.loads(report))
    if check and not passed:
        raise GateMissed(result)
    return result


def convert(model: PathLike, output: PathLike | Sequence[PathLike], **options: Any) -> Result:
    """Writes the float model in the format that each output's extension names."""
    return _run("convert", {"model": model, "output": output, **options}, check=True)


def quantize(
    model: PathLike,
    output: PathLike | Sequence[PathLike],
    *,
    calibration: Data | None = None,
    eval: Data | None = None,
    labels: Labels | None = None,
    metric: Metric | str | None = None,
    check: bool = True,
    **options: Any,
) -> Result:
    """Quantizes a model and measures it. Raises GateMissed instead of returning a failed result, if `check` is set."""
    options.update(model=model, output=output, calibration=calibration, eval=eval, labels=labels)
    return _run("quantize", options, check, metric)


def compare(
    reference: PathLike,
    candidate: PathLike,
    data: Data,
    *,
    labels: Labels | None = None,
    metric: Metric | str | None = None,
    check: bool = True,
    **options: Any,
) -> Result:
    """Measures how two models differ. Raises GateMissed instead of returning a failed result, if `check` is set."""
    options.update(reference=reference, candidate=candidate, data=data, labels=labels)
    return _run("compare", options, check, metric)


def set_threads(count: int) -> None:
    """Caps bitfold's threads in this process; 0 means one per core."""
    if count < 0:
        raise InputError(f"the thread count is {count}, and must be 0 or more")
    _core.set_threads(count)


class Model:
    """A model in any format that bitfold reads, ready to run. Several threads may run it at once."""

    def __init__(self, path: PathLike, **options: Any) -> None:
        self._session = _core.Session(_to_json({"model": path, **options}))
        self.inputs: list[str] = self._session.inputs()
        self.outputs: list[str] = self._session.outputs()

    def run(self, sample: Sample) -> Outputs:
        return dict(zip(self.outputs, self._session.run(named_arrays(sample)), strict=True))
