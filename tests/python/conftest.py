"""These tests run against the installed package, and the `bitfold` command that came with it."""

import subprocess
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).resolve().parents[2]


@pytest.fixture(scope="session")
def model():
    return ROOT / "examples/fashion-mnist/model.onnx"


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    subprocess.run([ROOT / "examples/fashion-mnist/make-data", folder], check=True)
    return folder


@pytest.fixture(scope="session")
def images(data):
    return np.load(data / "test.npy")[:200].astype(np.float32)


@pytest.fixture(scope="session")
def labels(data):
    return np.loadtxt(data / "labels.txt", dtype=int)[:200]
