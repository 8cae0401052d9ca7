"""Runs a batch manifest on a Dask cluster whose workers have this package and share the manifest's folder.

bitfold-dask /shared/zoo/manifest.json --scheduler tcp://scheduler:8786
"""

import argparse
import importlib.metadata
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

from ._samples import PathLike


def _batch(*arguments: PathLike, capture: bool = False) -> "subprocess.CompletedProcess[str]":
    """Runs the `bitfold` command that was installed with this package, which a worker may not have on its PATH."""
    program = next(file for file in importlib.metadata.files("bitfold") or [] if file.match("bin/bitfold"))
    return subprocess.run([str(program.locate()), "batch", *arguments], capture_output=capture, text=True, check=False)


def _run_shard(*arguments: PathLike) -> None:
    """A job's failure is remembered in the shared folder. This raises only where nothing was, so that Dask retries."""
    finished = _batch(*arguments, "--quiet", capture=True)
    if finished.returncode < 0 or not finished.stdout:
        raise RuntimeError(finished.stderr.strip() or f"bitfold ended with code {finished.returncode}")


def run_batch(
    manifest: PathLike,
    scheduler: str,
    *,
    reports: Iterable[PathLike] = (),
    state: PathLike | None = None,
    threads: int = 1,
    force: bool = False,
) -> int:
    """Prints the summary and returns the exit code of `bitfold batch`. Each job uses `threads` threads."""
    from distributed import Client, as_completed

    common: list[PathLike] = [Path(manifest).absolute()]
    common += ["--state", Path(state).absolute()] if state else []
    listing = _batch(*common, "--list", capture=True)
    if listing.returncode:
        print(listing.stderr, end="", file=sys.stderr)
        return listing.returncode
    groups = listing.stdout.rstrip("\n").split("\n")

    lost = False
    options = ["--threads", str(threads), *["--force"] * force]
    with Client(scheduler) as client:
        names = {
            client.submit(_run_shard, *common, *options, "--shard", f"{i}/{len(groups)}", pure=False, retries=2): name
            for i, name in enumerate(groups, start=1)
        }
        for done, future in enumerate(as_completed(names), start=1):
            error = future.exception()
            lost = lost or error is not None
            print(f"[{done}/{len(groups)}] {names[future]}{f': {error}' if error else ''}", file=sys.stderr)
    if lost:  # The folder may still hold an earlier run's results for those jobs, so a summary could mislead.
        print("Some jobs could not be run on the cluster. Run the batch again to resume.", file=sys.stderr)
        return 3
    return _batch(*common, "--collect", *(word for report in reports for word in ("--report", report))).returncode


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("manifest", help="at the same absolute path on every worker")
    parser.add_argument("--scheduler", required=True, metavar="ADDRESS")
    parser.add_argument("--report", action="append", default=[], dest="reports", metavar="FILE", help="may repeat")
    parser.add_argument("--state", metavar="FOLDER", help="a shared folder in which results are remembered")
    parser.add_argument("--threads", type=int, default=1, help="for each job; Dask runs one job per worker thread")
    parser.add_argument("--force", action="store_true", help="run unchanged jobs too")
    arguments = parser.parse_args()
    try:
        sys.exit(run_batch(**vars(arguments)))
    except ImportError as error:
        parser.exit(2, f"{error}: install bitfold with its extra, as bitfold[dask]\n")
    except OSError as error:
        parser.exit(3, f"{error}\n")
