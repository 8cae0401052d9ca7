"""OpenVINO, with models quantized by NNCF."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import openvino
from catalog import Model
from samples import Sample, Samples

VERSION = openvino.__version__.split("-")[0]
CALIBRATION_SAMPLES = 256


def prepare(model: Model, variant: str, source: Path, folder: Path) -> None:
    network = openvino.Core().read_model(source)
    if variant != "fp32":
        import nncf

        if variant == "int8":
            samples = nncf.Dataset(Samples(model, model.calibration, CALIBRATION_SAMPLES))
            kind = None if model.kind == "cnn" else nncf.ModelType.TRANSFORMER
            network = nncf.quantize(network, samples, preset=nncf.QuantizationPreset.MIXED, model_type=kind)
        else:
            network = nncf.compress_weights(
                network, mode=nncf.CompressWeightsMode.INT4_ASYM, group_size=32, all_layers=True
            )
    openvino.save_model(network, folder / "model.xml", compress_to_fp16=False)


def load(model: Model, variant: str, folder: Path, threads: int, exact: bool) -> Callable[[Sample], np.ndarray]:
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": threads,
        "INFERENCE_PRECISION_HINT": "f32",
        "ENABLE_HYPER_THREADING": True,
        "ENABLE_CPU_PINNING": False,
    }
    request = openvino.Core().compile_model(folder / "model.xml", "CPU", settings).create_infer_request()
    return lambda sample: request.infer(sample, share_inputs=True, share_outputs=True)[0]
