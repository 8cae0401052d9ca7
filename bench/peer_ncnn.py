"""ncnn, in fp32 only: its makers publish no package with its int8 calibration tools."""

import subprocess
from collections.abc import Callable
from pathlib import Path

import ncnn
import numpy as np
from catalog import Model
from environments import python
from samples import Sample

VERSION = ncnn.__version__


def prepare(model: Model, variant: str, source: Path, folder: Path) -> None:
    assert model.images
    converter = next(python("convert").parents[1].glob("lib/*/site-packages/pnnx/pnnx"))
    (folder / "model.onnx").symlink_to(source)
    shape = ",".join(map(str, model.images.shape))
    subprocess.run([converter, "model.onnx", f"inputshape=[{shape}]", "fp16=0"], cwd=folder, check=True)
    for path in folder.iterdir():
        if path.is_file() and not path.name.startswith("model.ncnn."):
            path.unlink()


def load(model: Model, variant: str, folder: Path, threads: int, exact: bool) -> Callable[[Sample], np.ndarray]:
    net = ncnn.Net()
    net.opt.num_threads = threads
    if net.load_param(str(folder / "model.ncnn.param")) or net.load_model(str(folder / "model.ncnn.bin")):
        raise RuntimeError("ncnn cannot load the converted model")

    def run(sample: Sample) -> np.ndarray:
        (image,) = sample.values()
        with net.create_extractor() as extractor:
            extractor.input("in0", ncnn.Mat(image[0]))
            failed, output = extractor.extract("out0")
            if failed:
                raise RuntimeError("ncnn cannot run the converted model")
            return np.array(output)[None]

    return run
