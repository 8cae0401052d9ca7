"""Turns the forms in which callers hold data into a path or into lists of named arrays."""

import os
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ._core import InputError

PathLike = str | os.PathLike[str]
# One array, arrays by input name, or a tuple of arrays in the inputs' order.
Sample = ArrayLike | Mapping[str, ArrayLike] | tuple[ArrayLike, ...]
# A path as on the command line; one array or arrays by name, whose first axis counts samples; or samples.
Data = PathLike | NDArray[Any] | Mapping[str, ArrayLike] | Iterable[Sample]
NamedArrays = list[tuple[str, NDArray[Any]]]

_NATIVE = frozenset(map(np.dtype, ("float32", "float64", "int64", "int32", "int8", "uint8", "bool")))


def _native(values: Any) -> NDArray[Any]:
    array = np.asarray(values)
    if array.dtype.kind not in "fiub":
        raise InputError(f"a sample holds {array.dtype}, and only real numbers are accepted")
    if array.dtype not in _NATIVE:
        array = array.astype(np.float32 if array.dtype.kind == "f" else np.int64)
    return np.asarray(array, order="C")


def named_arrays(sample: Sample) -> NamedArrays:
    """Arrays given by position have empty names."""
    if isinstance(sample, Mapping):
        return [(name, _native(values)) for name, values in sample.items()]
    return [("", _native(values)) for values in (sample if isinstance(sample, tuple) else (sample,))]


def _samples(data: Any) -> Iterator[NamedArrays]:
    if not isinstance(data, Mapping):
        yield from map(named_arrays, data)
        return
    arrays = named_arrays(data)
    counts = {name: len(array) if array.ndim else 0 for name, array in arrays}
    if len(set(counts.values())) != 1:
        raise InputError(f"the first axis counts samples, so it must be equal in all arrays; found {counts}")
    for index in range(counts[arrays[0][0]]):
        yield [(name, array[index, ...]) for name, array in arrays]


def _write_sample(arrays: NamedArrays, stem: Path) -> None:
    if len(arrays) == 1 and not arrays[0][0]:
        np.save(stem.with_suffix(".npy"), arrays[0][1])
        return
    if not all(name for name, _ in arrays):
        raise InputError("samples of several arrays that come from an iterator must be dictionaries by input name")
    with zipfile.ZipFile(stem.with_suffix(".npz"), "w") as archive:
        for name, array in arrays:
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array)


def gather(data: Data | None, folder: Path) -> tuple[PathLike | None, list[NamedArrays]]:
    """Gives a path or samples. What is not in memory already goes into `folder`, so that it never has to be."""
    if data is None or isinstance(data, str | os.PathLike):
        return data, []
    if isinstance(data, np.ndarray | Mapping | Sequence):
        if samples := list(_samples(data)):
            return None, samples
    else:
        folder.mkdir()
        for index, arrays in enumerate(_samples(data)):
            _write_sample([(name, array[None]) for name, array in arrays], folder / f"{index:09}")
        if any(folder.iterdir()):
            return folder, []
    raise InputError(f"the {folder.name} data has no samples")
