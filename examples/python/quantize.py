"""Quantizes the demo model from NumPy arrays, gates it on a metric of our own, and runs it.

usage: quantize.py FOLDER, where FOLDER was written by examples/fashion-mnist/make-data
"""

import sys
from pathlib import Path

import bitfold
import numpy as np

folder = Path(sys.argv[1])
images = np.load(folder / "test.npy")[:2000]
labels = np.loadtxt(folder / "labels.txt", dtype=int)[:2000]


def worst_class_recall(reference: list[dict[str, np.ndarray]], candidate: list[dict[str, np.ndarray]]) -> float:
    predicted = np.array([outputs["logits"].argmax() for outputs in candidate])
    return min(float(np.mean(predicted[labels == label] == label)) for label in range(10))


result = bitfold.quantize(
    Path(__file__).parent.parent / "fashion-mnist/model.onnx",
    folder / "python.bfm",
    calibration=np.load(folder / "calibration.npy"),
    eval=images,
    labels=labels,
    metric=worst_class_recall,
    min_metric=0.65,
    max_top1_drop=0.5,
)
print(result)

model = bitfold.Model(folder / "python.bfm")
print("The first image is of class", model.run(images[0])["logits"].argmax())
