"""bitfold and its peers behind one interface. Each job is a process of its own, so that its cost can be measured."""

import argparse
import json
import os
import shutil
import subprocess
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from catalog import CACHE, GROUPS, MODELS, ROOT, Model
from environments import python, script, variables

PROGRAM = Path(os.environ.get("BITFOLD", ROOT / "build/bitfold")).absolute()
ENVIRONMENTS = {"onnxruntime": "onnx", "openvino": "onnx", "mnn": "mnn", "ncnn": "mnn", "python": "bitfold"}
PEERS = ["bitfold", *ENVIRONMENTS]

# A variant is a precision, then a dash and a setting where a tool has several.
OUR_OPTIONS = {
    "int8": "",
    "int8-fast": "--effort fast",
    "int8-max": "--effort max",
    "hybrid8": "--mode hybrid",
    "hybrid4": "--mode hybrid --bits 4",
    "weight4": "--mode weight-only --bits 4",
    "weight3": "--mode weight-only --bits 3",
    "weight3-auto": "--mode weight-only --bits auto",
}


class JobFailed(Exception):
    pass


@dataclass(frozen=True)
class Cost:
    seconds: float
    peak_mb: float
    output: str


def measure(command: list[str], threads: int, folder: Path | None = None) -> Cost:
    """Runs a command to its end: wall time and peak resident memory of the whole process."""
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+", errors="replace") as log:
        start = time.perf_counter()
        process = subprocess.Popen(command, stdout=output, stderr=log, env=variables(threads), cwd=folder)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        process.returncode = os.waitstatus_to_exitcode(status)
        output.seek(0)
        log.seek(0)
        if process.returncode:
            raise JobFailed(f"exit code {process.returncode}: {(output.read() + log.read()).strip()[-400:]}")
        return Cost(seconds, usage.ru_maxrss * 1024 / 1e6, output.read())


def source_of(model: Model) -> Path:
    """The ONNX file that the peers start from. Makes the model too, if it is one of models.py's."""
    folder = CACHE / "converted" / model.name
    if not model.path.exists() and model.path.is_relative_to(CACHE):
        subprocess.run(script("torch", "models.py", model.name), env=variables(2), check=True)
    if not (folder / "names.json").exists():
        folder.mkdir(parents=True, exist_ok=True)
        original = model.path
        if model.path.is_dir():
            original = folder / "from-paddle.onnx"
            files = ["--model_filename", "inference.pdmodel", "--params_filename", "inference.pdiparams"]
            converter = [str(python("convert").with_name("paddle2onnx")), "--opset_version", "14"]
            measure([*converter, "--model_dir", str(model.path), *files, "--save_file", str(original)], 1)
        measure(script("onnx", "source.py", model.name, original, folder), 1)
    return (folder / "source.onnx").resolve()


class Contender:
    """One tool's version of one model. Its files are cached in `folder`."""

    def __init__(self, peer: str, variant: str, model: Model) -> None:
        self.peer, self.variant, self.model = peer, variant, model
        self.folder = CACHE / "converted" / model.name / f"{peer}-{variant}"

    def command(self, job: str, threads: int, folder: Path, *paths: Path) -> list[str]:
        """One of worker.py's jobs, on the model in `folder`."""
        needs_torch = self.peer == "onnxruntime" and job == "prepare" and "hqq" in self.variant
        environment = "torch" if needs_torch else ENVIRONMENTS[self.peer]
        return script(environment, "worker.py", self.peer, threads, job, self.model.name, self.variant, folder, *paths)

    def is_cached(self) -> bool:
        return self.folder.exists()

    def make(self, threads: int) -> Cost:
        """Converts or quantizes the model anew."""
        source = source_of(self.model)
        with tempfile.TemporaryDirectory(dir=self.folder.parent) as scratch:
            unfinished = Path(scratch, "model")
            unfinished.mkdir()
            cost = measure(self.command("prepare", threads, unfinished, source), threads, Path(scratch))
            shutil.rmtree(self.folder, ignore_errors=True)
            unfinished.rename(self.folder)
        return cost

    def prepare(self, threads: int) -> None:
        if not self.is_cached():
            self.make(threads)

    def run(self, job: str, threads: int, *paths: Path) -> Cost:
        return measure(self.command(job, threads, self.folder, *paths), threads)

    def size(self) -> int:
        return sum(path.stat().st_size for path in self.folder.iterdir())

    def median_ms(self, threads: int, runs: int) -> float:
        key = (self.peer, threads)
        if key not in servers or servers[key].poll() is not None:
            command = script(ENVIRONMENTS[self.peer], "worker.py", self.peer, threads, "serve")
            with (CACHE / "converted" / f"{self.peer}.log").open("w") as log:
                pipe = subprocess.PIPE
                servers[key] = subprocess.Popen(
                    command, stdin=pipe, stdout=pipe, stderr=log, text=True, env=variables(threads)
                )
        server = servers[key]
        assert server.stdin and server.stdout
        print(json.dumps([self.model.name, self.variant, str(self.folder), runs]), file=server.stdin, flush=True)
        if answer := server.stdout.readline():
            return float(answer)
        raise JobFailed(f"exit code {server.wait()}: see {self.peer}.log in {CACHE / 'converted'}")


# Workers that keep models loaded between rounds. Each ends when this process closes its input.
servers: dict[tuple[str, int], "subprocess.Popen[str]"] = {}


class Bitfold(Contender):
    """Through the command line. `bitfold bench` times the C++ interface."""

    def is_cached(self) -> bool:
        return self.folder.exists() and self.folder.stat().st_mtime > PROGRAM.stat().st_mtime

    def image_options(self) -> list[str]:
        if not (images := self.model.images):
            return []
        mean, std = (",".join(map(str, values)) for values in (images.mean, images.std))
        return ["--mean", mean, "--std", std, *["--bgr"] * images.bgr]

    def preparation(self, output: Path, threads: int) -> list[object]:
        model, images = self.model, self.model.images
        arguments: list[object] = [model.path, "-o", output]
        if images and images.free_input:
            arguments += ["--input-shape", f"{images.free_input}={'x'.join(map(str, images.shape))}"]
        if self.variant == "fp32":
            return ["convert", *arguments]
        if model.calibration:
            arguments += ["--calibration", model.calibration, *self.image_options()]
        if model.kind == "large":  # the peer's block size
            arguments += ["--block", 32]
        if self.variant == "weight3-auto":
            uniform = Bitfold(self.peer, "weight3", model)
            uniform.prepare(threads)
            arguments += ["--max-size", uniform.size()]
        elif model.calibration and "8" not in self.variant:
            # Any accuracy gate replaces the test for collapse: a poor result must be measured, not refused.
            arguments += ["--min-cosine", "-1"]
        return ["quantize", *arguments, *OUR_OPTIONS[self.variant].split()]

    def command(self, job: str, threads: int, folder: Path, *paths: Path) -> list[str]:
        file = folder / "model.bfm"
        arguments: list[object]
        if job == "prepare":
            arguments = self.preparation(file, threads)
        elif job == "compare":
            arguments = [
                "compare",
                paths[0] / "model.bfm",
                file,
                "--data",
                self.model.evaluation,
                *self.image_options(),
            ]
        elif job == "outputs":
            arguments = ["run", file, "--data", paths[0], "-o", paths[1]]
        else:
            arguments = ["bench", file, "--json", *([] if self.model.images else ["--data", self.model.timing])]
            arguments += ["--runs", 1] if job == "once" else []
        return [str(part) for part in (PROGRAM, *arguments, "--threads", threads, "--quiet")]

    def median_ms(self, threads: int, runs: int) -> float:
        command = [*self.command("time", threads, self.folder), "--runs", str(runs)]
        return float(json.loads(measure(command, threads).output)["median_ms"])


def contender(peer: str, variant: str, model: Model) -> Contender:
    return (Bitfold if peer == "bitfold" else Contender)(peer, variant, model)


def version(peer: str) -> str:
    if peer == "bitfold":
        return measure([str(PROGRAM), "--version"], 1).output.split()[-1]
    return measure(script(ENVIRONMENTS[peer], "worker.py", peer, 1, "version"), 1).output.strip()


def add_filters(parser: argparse.ArgumentParser, default_models: list[str]) -> None:
    names = [*GROUPS, *MODELS]
    parser.add_argument(
        "--models", nargs="+", choices=names, default=default_models, metavar="NAME", help=" ".join(names)
    )
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=PEERS[:-1], help="python is bitfold's package")
    parser.add_argument("--variants", nargs="+", metavar="NAME", help="such as fp32, int8, hybrid8 or weight4-hqq")
    parser.add_argument("--output", type=Path, default=ROOT / "build/bench", help="folder for the results")
    parser.add_argument("--append", action="store_true", help="keep the folder's results for other cases")


def select_contenders(lineup: dict[str, str], model: Model, filters: argparse.Namespace) -> list[Contender]:
    """`lineup` gives each peer's variants, separated by spaces."""
    return [
        contender(peer, variant, model)
        for peer in filters.peers
        for variant in lineup.get(peer, "").split()
        if not filters.variants or variant in filters.variants
    ]
