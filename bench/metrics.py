"""Writes the samples that every tool is given, and scores a tool's outputs against the float model's.

usage: metrics.py samples MODEL LIMIT FOLDER
       metrics.py score MODEL LIMIT REFERENCE_OUTPUTS CANDIDATE_OUTPUTS
"""

import json
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from catalog import MODELS, Model
from samples import Samples, tensor_names


def first_outputs(model: Model, folder: Path) -> Iterator[np.ndarray]:
    name = tensor_names(model)["outputs"][0]
    for path in sorted(folder.glob("*.npz")):
        with np.load(path) as arrays:
            output = arrays[name if name in arrays else "arr_0"]
        yield output.reshape(-1, output.shape[-1]).astype(np.float64)


def log_probabilities(model: Model, output: np.ndarray) -> np.ndarray:
    logits = np.log(np.maximum(output, 1e-12)) if model.metric == "probabilities" else output
    shifted = logits - logits.max(axis=-1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True)))


def score(model: Model, samples: Samples, reference: Path, candidate: Path) -> dict[str, float]:
    """Means over the samples. "error" is the KL divergence, or for embeddings one minus the cosine."""
    labels = dict(line.split() for line in model.labels.read_text().splitlines()) if model.labels else {}
    errors, scores = [], []
    pairs = zip(first_outputs(model, reference), first_outputs(model, candidate), samples.names, strict=True)
    for index, (expected, actual, name) in enumerate(pairs):
        if model.metric == "embeddings":
            a, b = expected.mean(axis=0), actual.mean(axis=0)
            scores.append(a @ b / np.sqrt((a @ a) * (b @ b)))
            errors.append(1 - scores[-1])
            continue
        p, q = log_probabilities(model, expected), log_probabilities(model, actual)
        errors.append((np.exp(p) * (p - q)).sum(axis=-1).mean())
        if model.metric == "tokens":
            following = samples[index]["input_ids"][0, 1:]
            scores.append(-q[np.arange(len(following)), following].mean())
        else:
            scores.append(100.0 * (q.argmax() == int(labels[name]) + model.label_offset))
    mean = np.mean(scores)
    return {"error": float(np.mean(errors)), "score": float(np.exp(mean) if model.metric == "tokens" else mean)}


def main() -> None:
    model, folders = MODELS[sys.argv[2]], [Path(argument) for argument in sys.argv[4:]]
    samples = Samples(model, model.evaluation, int(sys.argv[3]))
    if sys.argv[1] == "score":
        print(json.dumps(score(model, samples, *folders)))
        return
    for index, sample in enumerate(samples):
        np.savez(folders[0] / f"{index:05}.npz", allow_pickle=False, **sample)


if __name__ == "__main__":
    main()
