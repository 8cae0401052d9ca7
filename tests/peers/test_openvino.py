"""OpenVINO runs the files written for it, in integers."""

import openvino
import pytest
from onnx_support import (
    HARD_CASES,
    bitfold,
    classifier,
    classifier_images,
    hard_case_sqnr,
    mean_kl,
    needs_shared,
    quantize_classifier,
)

pytestmark = needs_shared


def load(model):
    options = {"INFERENCE_NUM_THREADS": 1, "INFERENCE_PRECISION_HINT": "f32"}
    return openvino.Core().compile_model(str(model), "CPU", options)


def float_convolutions(compiled):
    facts = (node.get_rt_info() for node in compiled.get_runtime_model().get_ops())
    return sum(
        node["layerType"].astype(str) == "Convolution" and node["runtimePrecision"].astype(str) not in ("u8", "i8")
        for node in facts
    )


def divergence(name, compiled):
    images = list(classifier_images(name, 50))
    expected, actual = ([model(image)[0] for image in images] for model in (load(classifier(name)), compiled))
    return mean_kl(name, expected, actual)


# Each bound is what NNCF's own int8 model reaches.
@pytest.mark.parametrize(("name", "bound"), [("mobilenet-v2", 0.0309), ("tiny-darknet", 0.0271)])
def test_classifier(name, bound, tmp_path):
    compiled = load(quantize_classifier(name, tmp_path / "quantized.onnx", "--target", "openvino"))
    assert float_convolutions(compiled) <= 2
    assert divergence(name, compiled) <= bound


def test_four_bit_blocks(tmp_path):
    options = ["--target", "openvino", "--mode", "weight-only", "--bits", "4", "--block", "32"]
    assert divergence("squeezenet", load(quantize_classifier("squeezenet", tmp_path / "q.onnx", *options))) <= 0.1


@pytest.mark.parametrize("case", HARD_CASES, ids=lambda path: path.name)
def test_hard_case(case, tmp_path):
    model = tmp_path / "quantized.onnx"
    data = case / "calibration.npz"
    bitfold("quantize", case / "model.onnx", "-o", model, "--calibration", data, "--target", "openvino")
    compiled = load(model)
    ranks = {name: len(port.partial_shape) for port in compiled.inputs for name in port.names}

    def run(feeds):
        return {name: array for port, array in compiled(feeds).items() for name in port.names}

    assert hard_case_sqnr(case, run, ranks) >= 25
