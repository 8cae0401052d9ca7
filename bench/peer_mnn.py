"""MNN. Its tools are called directly, because their command-line wrappers send usage logs."""

import json
import tempfile
from collections.abc import Callable
from pathlib import Path

import _tools
import MNN
import numpy as np
from catalog import Model
from samples import Sample, Samples, tensor_names

VERSION = MNN.version()
WEIGHT_OPTIONS = {
    "hybrid8": "--weightQuantBits 8",
    "hybrid4": "--weightQuantBits 4 --weightQuantAsymmetric=1",
    "weight4": "--weightQuantBits 4 --weightQuantAsymmetric=1",
    "weight4-hqq": "--weightQuantBits 4 --weightQuantAsymmetric=1 --weightQuantBlock 32 --hqq",
    "weight3-hqq": "--weightQuantBits 3 --weightQuantAsymmetric=1 --weightQuantBlock 32 --hqq",
}


def calibrate(model: Model, float_model: Path, output: Path) -> None:
    assert model.images
    samples = Samples(model, model.calibration)
    with tempfile.TemporaryDirectory() as scratch:
        for name in samples.names:
            Path(scratch, name).symlink_to(samples.source / name)
        settings = {
            "format": "BGR" if model.images.bgr else "RGB",
            "mean": [float(mean) for mean in model.images.mean],
            "normal": [1 / std for std in model.images.std],
            "width": model.images.width,
            "height": model.images.height,
            "path": f"{scratch}/",
            "used_image_num": len(samples),
            "feature_quantize_method": "KL",
            "weight_quantize_method": "MAX_ABS",
        }
        config = output.with_name("calibration.json")
        config.write_text(json.dumps(settings))
        _tools.mnnquant(["mnnquant", str(float_model), str(output), str(config)])
        config.unlink()


def prepare(model: Model, variant: str, source: Path, folder: Path) -> None:
    converted = folder / ("float.mnn" if variant == "int8" else "model.mnn")
    files = ["--modelFile", str(source), "--MNNModel", str(converted)]
    _tools.mnnconvert(["mnnconvert", "-f", "ONNX", *files, *WEIGHT_OPTIONS.get(variant, "").split()])
    if variant == "int8":
        calibrate(model, converted, folder / "model.mnn")
        converted.unlink()
    if not (folder / "model.mnn").exists():
        raise RuntimeError("MNN wrote no model")


def load(model: Model, variant: str, folder: Path, threads: int, exact: bool) -> Callable[[Sample], np.ndarray]:
    names, expr = tensor_names(model), MNN.expr
    memory = 2 if variant.startswith("hybrid") else 0  # 2 is the low-memory mode, which keeps weights quantized
    runtime = MNN.nn.create_runtime_manager(({"backend": 0, "numThread": threads, "memory": memory},))
    module = MNN.nn.load_module_from_file(
        str(folder / "model.mnn"),
        names["inputs"],
        names["outputs"],
        runtime_manager=runtime,
        shape_mutable=not model.images,
    )

    def variable(array: np.ndarray) -> object:
        if array.dtype == np.float32:
            return expr.const(array, list(array.shape), expr.NCHW, expr.float)
        return expr.const(array.astype(np.int32), list(array.shape), expr.NCHW, expr.int)

    def run(sample: Sample, keep_alive: object = runtime) -> np.ndarray:
        output = expr.convert(module.forward([variable(sample[name]) for name in names["inputs"]])[0], expr.NCHW)
        return np.array(output.read())

    return run
