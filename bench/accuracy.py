"""Measures the accuracy that bitfold and its peers keep, and writes accuracy.md and accuracy.json.

    python3 bench/accuracy.py
    python3 bench/accuracy.py --models squeezenet --variants int8 --samples 200

Every tool is given the same tensors, and is scored by the same code against ONNX Runtime's fp32 outputs. The peers'
scores are cached with their models.
"""

import argparse
import json
import shutil
import sys
import tempfile
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

from catalog import CACHE, MODELS, Model, select_models
from contenders import Contender, add_filters, contender, measure, select_contenders
from environments import script
from results import Results, figure_table, noting_failure, ratio_table

LINEUPS = {
    "cnn": {
        "bitfold": "int8 int8-fast weight4 weight3 weight3-auto",
        "onnxruntime": "fp32 int8 int8-percentile int8-nncf",
        "mnn": "int8 weight4 weight4-hqq weight3-hqq",
    },
    "vit": {"bitfold": "int8", "onnxruntime": "fp32 int8 hybrid8"},
    "encoder": {"bitfold": "int8", "onnxruntime": "fp32 hybrid8"},
    "decoder": {
        "bitfold": "weight4 hybrid4",
        "onnxruntime": "fp32 weight4 weight4-block128 weight4-hqq weight4-float-head hybrid4",
    },
}
TABLES = {
    ("logits", "probabilities"): ("Classifiers: KL divergence (top-1), file size", "{error:.3g} ({score:.1f})"),
    ("embeddings",): ("Mean-pooled embeddings: cosine to fp32, file size; ratios are of 1 - cosine", "{score:.5f}"),
    ("tokens",): ("Language models: KL divergence per token (perplexity), file size", "{error:.3g} ({score:.1f})"),
}


class Judge:
    """Scores versions of one model. The samples and the float outputs are made only if some score is not cached."""

    def __init__(self, model: Model, limit: int, threads: int, scratch: Path) -> None:
        self.model, self.limit, self.threads, self.scratch = model, limit, threads, scratch

    def empty_folder(self, name: str) -> Path:
        shutil.rmtree(self.scratch / name, ignore_errors=True)
        (self.scratch / name).mkdir()
        return self.scratch / name

    def metrics(self, job: str, *folders: Path) -> str:
        return measure(script("onnx", "metrics.py", job, self.model.name, self.limit, *folders), 1).output

    @cached_property
    def samples(self) -> Path:
        folder = self.empty_folder("samples")
        self.metrics("samples", folder)
        return folder

    def outputs(self, each: Contender, name: str) -> Path:
        each.prepare(self.threads)
        folder = self.empty_folder(name)
        each.run("outputs", self.threads, self.samples, folder)
        return folder

    @cached_property
    def reference(self) -> Path:
        return self.outputs(contender("onnxruntime", "fp32", self.model), "reference")

    def figures(self, each: Contender) -> dict[str, float]:
        each.prepare(self.threads)
        cached = each.folder.with_name(f"{each.folder.name}.{self.limit}.json")
        if not cached.exists() or cached.stat().st_mtime < each.folder.stat().st_mtime:
            outputs = self.reference if each.variant == "fp32" else self.outputs(each, "candidate")
            cached.write_text(self.metrics("score", self.reference, outputs))
        return {**json.loads(cached.read_text()), "mb": each.size() / 1e6}


def sections(results: Results) -> Iterator[str]:
    for metrics, (title, layout) in TABLES.items():
        if rows := [row for row in results.rows if MODELS[row.model].metric in metrics]:
            yield f"### {title}"
            yield figure_table(rows, layout + ", {mb:.2f} MB")
            yield ratio_table(rows, "error")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_filters(parser, ["five", "outliers", "held-out", "text", "more-transformers"])
    parser.add_argument("--samples", type=int, default=0, help="use only this many, spread evenly")
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()

    results = Results(options.output / "accuracy.json", options.append)
    CACHE.mkdir(parents=True, exist_ok=True)
    for model in select_models(options.models):
        print(model.name, file=sys.stderr)
        if model.metric in ("logits", "probabilities") and not model.labels:
            parser.error(f"{model.name} has no labelled data")
        with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
            judge = Judge(model, options.samples, options.threads, Path(scratch))
            for each in select_contenders(LINEUPS[model.kind], model, options):
                row = results.row("accuracy", 0, each)
                with noting_failure(row):
                    row.figures = judge.figures(each)
        results.save()
    results.publish(sections(results))


if __name__ == "__main__":
    main()
