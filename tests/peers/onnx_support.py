"""What the tests of ONNX files share: the program, the shared models and the measures."""

import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

ROOT = Path(__file__).resolve().parents[2]
PROGRAM = Path(os.environ.get("BITFOLD", ROOT / "build" / "bitfold"))
SHARED = ROOT.parent / "shared"
HARD_CASES = sorted(path.parent for path in SHARED.glob("hard-cases/*/model.onnx"))
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="../shared is absent")

IMAGENET = ("123.675,116.28,103.53", "58.395,57.12,57.375")
# Each classifier's mean and std.
CLASSIFIERS = {
    "mobilenet-v1": ("127.5", "127.5"),
    "mobilenet-v2": ("127.5", "127.5"),
    "shufflenet-v2": IMAGENET,
    "squeezenet": IMAGENET,
    "tiny-darknet": ("0", "255"),
}


def attempt(*arguments):
    command = [PROGRAM, *arguments, "--threads", "1", "--quiet"]
    return subprocess.run([str(part) for part in command], capture_output=True, text=True, timeout=600)


def bitfold(*arguments):
    result = attempt(*arguments)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def save_sample(path, feeds):
    np.savez(path, **{name: np.asarray(array)[None] for name, array in feeds.items()})
    return path


def run_bitfold(model, feeds, folder):
    """One sample's outputs, by name."""
    bitfold("run", model, "--data", save_sample(folder / "sample.npz", feeds), "-o", folder / "outputs.npz")
    return {name: array[0] for name, array in np.load(folder / "outputs.npz").items()}


def sqnr(expected, actual):
    expected, actual = np.asarray(expected, np.float64), np.asarray(actual, np.float64)
    assert expected.shape == actual.shape
    return 10 * np.log10((np.sum(expected**2) + 1e-30) / (np.sum((expected - actual) ** 2) + 1e-60))


def worst_sqnr(expected, actual):
    assert set(expected) == set(actual)
    return np.min([sqnr(expected[name], actual[name]) for name in expected])


def hard_case_sqnr(case, run, ranks):
    """The worst output's SQNR over the case's samples. `run` maps one sample to outputs; `ranks` are the inputs'."""
    data, expected = dict(np.load(case / "test.npz")), np.load(case / "expected.npz")
    count = len(next(iter(data.values())))
    outputs = [run({k: x[i] if x.ndim > ranks[k] else x[i : i + 1] for k, x in data.items()}) for i in range(count)]
    return np.min([sqnr(y, np.reshape([output[k] for output in outputs], y.shape)) for k, y in expected.items()])


def classifier(name):
    return SHARED / "models" / "imagenet" / name / "model.onnx"


def quantize_classifier(name, output, *options):
    mean, std = CLASSIFIERS[name]
    images = SHARED / "data" / "imagenet-calibration" / "images"
    bitfold("quantize", classifier(name), "-o", output, "--calibration", images, "--mean", mean, "--std", std, *options)
    return output


def classifier_images(name, count, part="imagenet-val"):
    mean, std = (np.array(text.split(","), np.float32) for text in CLASSIFIERS[name])
    paths = sorted((SHARED / "data" / part / "images").iterdir())
    for path in paths[:: len(paths) // count][:count]:
        pixels = np.asarray(Image.open(path).convert("RGB").resize((224, 224), Image.Resampling.BILINEAR), np.float32)
        yield np.ascontiguousarray(((pixels - mean) / std).transpose(2, 0, 1)[None])


def mean_kl(name, expected, actual):
    def log_probabilities(outputs):
        x = np.asarray(outputs, np.float64).reshape(len(outputs), -1)
        x = np.log(np.maximum(x, 1e-12)) if name == "shufflenet-v2" else x
        return x - np.logaddexp.reduce(x, axis=1, keepdims=True)

    p, q = log_probabilities(expected), log_probabilities(actual)
    return np.mean(np.sum(np.exp(p) * (p - q), axis=1))
