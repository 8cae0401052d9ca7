from collections.abc import Callable
from typing import Any

from numpy.typing import NDArray

_Sample = list[tuple[str, NDArray[Any]]]

version: str

class InputError(ValueError): ...

class Session:
    def __init__(self, options: str, /) -> None: ...
    def inputs(self) -> list[str]: ...
    def outputs(self) -> list[str]: ...
    def run(self, sample: _Sample, /) -> list[NDArray[Any]]: ...

def set_threads(count: int, /) -> None: ...
def run_job(
    command: str,
    options: str,
    calibration: list[_Sample],
    data: list[_Sample],
    labels: list[int],
    metric: Callable[..., float] | None,
    log: Callable[[str], None],
    /,
) -> tuple[bool, str, str]: ...
