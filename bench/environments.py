"""The peers' virtual environments, made on first use outside the checkout."""

import functools
import os
import subprocess
import sys
from pathlib import Path

from catalog import ROOT

PEERS = Path(os.environ.get("BITFOLD_PEERS", Path.home() / ".cache/bitfold/peers")).absolute()
NO_USAGE_REPORTS = dict(line.split("=") for line in (ROOT / "bench/no-usage-reports.env").read_text().split())


@functools.cache
def python(environment: str) -> Path:
    """The interpreter of an environment that has bench/requirements/<environment>.txt installed."""
    folder = PEERS / environment
    interpreter, installed = folder / "bin/python", folder / "bench-requirements.txt"
    wanted = ROOT / "bench/requirements" / f"{environment}.txt"
    if not installed.exists() or installed.read_text() != wanted.read_text():
        print(f"Installing {wanted.name} into {folder}", file=sys.stderr)
        if not interpreter.exists():
            subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        options = ["--no-deps"] if environment == "convert" else []
        subprocess.run([interpreter, "-m", "pip", "install", "-q", *options, "-r", wanted], check=True, cwd=ROOT)
        installed.write_text(wanted.read_text())
    return interpreter


def script(environment: str, name: str, *arguments: object) -> list[str]:
    """The command that runs one of this folder's scripts in an environment."""
    return [str(part) for part in (python(environment), ROOT / "bench" / name, *arguments)]


def variables(threads: int) -> dict[str, str]:
    return {**os.environ, **NO_USAGE_REPORTS, "OMP_NUM_THREADS": str(threads)}
