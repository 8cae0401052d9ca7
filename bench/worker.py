"""Does one job with one peer, inside that peer's environment. contenders.py starts it.

usage: worker.py PEER THREADS serve|version
       worker.py PEER THREADS prepare|once|outputs|compare MODEL VARIANT FOLDER [PATH ...]
"""

import importlib
import json
import os
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TextIO

import numpy as np
from catalog import MODELS
from samples import Sample, Samples, timing_sample


def median_ms(run: Callable[[Sample], np.ndarray], sample: Sample, runs: int) -> float:
    run(sample)
    times = []
    for _ in range(runs):
        start = time.perf_counter()
        run(sample)
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times)


def serve(peer: Any, threads: int, answers: TextIO) -> None:
    """Answers requests to time a model, keeping the variants of the latest model loaded between rounds."""
    loaded: dict[str, dict[str, Any]] = {}
    for line in sys.stdin:
        name, variant, folder, runs = json.loads(line)
        if name not in loaded:
            loaded = {name: {}}
        if variant not in loaded[name]:
            loaded[name][variant] = peer.load(MODELS[name], variant, Path(folder), threads, exact=False)
        print(median_ms(loaded[name][variant], timing_sample(MODELS[name]), runs), file=answers, flush=True)


def do_job(peer: Any, threads: int, job: str, name: str, variant: str, *arguments: str) -> object:
    model, (folder, *paths) = MODELS[name], map(Path, arguments)
    if job == "prepare":
        return peer.prepare(model, variant, paths[0], folder)
    run = peer.load(model, variant, folder, threads, exact=job == "outputs")
    if job == "once":
        return run(timing_sample(model)).shape
    if job == "compare":
        reference = peer.load(model, "fp32", paths[0], threads, exact=False)
        samples = Samples(model, model.evaluation)
        return float(np.mean([run(sample).argmax() == reference(sample).argmax() for sample in samples]))
    for index, sample in enumerate(Samples(model, paths[0])):
        np.savez(paths[1] / f"{index:05}.npz", run(sample))
    return None


def main() -> None:
    # Peers print to standard output, so the answers get a descriptor of their own.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    peer, threads = importlib.import_module(f"peer_{sys.argv[1]}"), int(sys.argv[2])
    if sys.argv[3] == "serve":
        serve(peer, threads, answers)
    elif sys.argv[3] == "version":
        print(peer.VERSION, file=answers, flush=True)
    else:
        print(do_job(peer, threads, *sys.argv[3:]), file=answers, flush=True)


if __name__ == "__main__":
    main()
