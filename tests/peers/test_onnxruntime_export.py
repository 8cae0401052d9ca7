"""Quantized ONNX from bitfold is valid, fuses in ONNX Runtime, and gives there what bitfold measured."""

import json

import numpy as np
import onnx
import pytest
from onnx_support import (
    CLASSIFIERS,
    HARD_CASES,
    attempt,
    bitfold,
    classifier,
    classifier_images,
    hard_case_sqnr,
    mean_kl,
    needs_shared,
    quantize_classifier,
    run_bitfold,
    worst_sqnr,
)
from onnxruntime_support import fused_operator_counts, operator_counts, random_feeds, runner, session, write_model

# The lowest mean KL divergence of ONNX Runtime's, NNCF's and MNN's own int8 models.
BEST_PEER_KL = {
    "mobilenet-v1": 0.0282,
    "mobilenet-v2": 0.0309,
    "shufflenet-v2": 0.0112,
    "squeezenet": 0.0101,
    "tiny-darknet": 0.0271,
}

# Every kind of layer, with a tied table and widths that leave short blocks.
NETWORK = """g (float[1,8,12,12] x, int64[1,5] tokens) => (float[1,10] y, float[1,5,40] z)
    <float low = {0}, float high = {6}> {
    c1 = Conv<pads = [1, 1, 1, 1]>(x, w1, b1)
    r1 = Clip(c1, low, high)
    c2 = Conv<group = 40, pads = [1, 1, 1, 1]>(r1, w2, b1)
    a = Add(c2, r1)
    c3 = Conv<group = 40, strides = [2, 2]>(a, w3)
    r3 = Relu(c3)
    c4 = ConvTranspose<group = 2, strides = [2, 2]>(r3, w4)
    c5 = ConvTranspose(c4, w5)
    c6 = Conv<strides = [3, 3]>(c5, w6)
    f = Flatten(c6)
    y = Gemm<transB = 1>(f, w7, b7)
    e = Gather(table, tokens)
    m = MatMul(e, w8)
    h = Tanh(m)
    n = MatMul(h, w9)
    t = Transpose(table)
    z = MatMul(n, t)}"""
WEIGHTS = {
    "w1": (40, 8, 3, 3),
    "b1": (40,),
    "w2": (40, 1, 3, 3),
    "w3": (80, 1, 3, 3),
    "w4": (80, 20, 2, 2),
    "w5": (40, 37, 3, 3),
    "w6": (16, 37, 3, 3),
    "w7": (10, 256),
    "b7": (10,),
    "table": (40, 64),
    "w8": (64, 131),
    "w9": (131, 64),
}


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    folder = tmp_path_factory.mktemp("network")
    model = write_model(folder / "model.onnx", NETWORK, WEIGHTS)
    samples = [random_feeds(session(model), seed=seed) for seed in range(1, 33)]
    np.savez(folder / "samples.npz", **{name: [sample[name] for sample in samples] for name in samples[0]})
    return model


def quantize(network, folder, *options):
    output = folder / "quantized.onnx"
    bitfold("quantize", network, "-o", output, "--calibration", network.parent / "samples.npz", *options)
    onnx.checker.check_model(output, full_check=True)
    return output


def largest_dense_code(model):
    graph = onnx.load(model).graph
    codes = [onnx.numpy_helper.to_array(t) for t in graph.initializer if t.data_type == onnx.TensorProto.INT8]
    return max(np.abs(c.astype(int)).max() for c in codes if c.ndim == 4 and c.shape[1] > 1)


@pytest.mark.parametrize(
    ("options", "operator", "least_sqnr", "least_agreement"),
    [
        ("--mode static", "QLinearConv", 24, 40),
        ("--mode static --bits 4", "QLinearConv", 10, 40),
        ("--mode static --target tensorrt", None, 24, 40),
        ("--mode static --target openvino", None, 24, 40),
        ("--mode hybrid", "DynamicQuantizeMatMul", 26, 40),
        ("--mode hybrid --bits 4 --block 32", "MatMulNBits", 12, 35),
        ("--mode weight-only", None, 33, 90),
        ("--mode weight-only --bits 2 --block 16", "MatMulNBits", 2, 90),
        ("--mode weight-only --bits 4 --symmetric", "MatMulNBits", 12, 90),
        ("--mode weight-only --bits 3 --block 48", "MatMulNBits", 7, 90),
        ("--mode weight-only --bits 5 --block 7", None, 17, 90),
        ("--mode weight-only --bits 4 --block 32 --target openvino", None, 12, 90),
    ],
)
def test_mode(network, tmp_path, options, operator, least_sqnr, least_agreement):
    model = quantize(network, tmp_path, *options.split())
    feeds = random_feeds(session(network))
    outputs = runner(session(model, optimize="--target" not in options))(feeds)
    assert worst_sqnr(runner(session(network))(feeds), outputs) >= least_sqnr
    assert worst_sqnr(outputs, run_bitfold(model, feeds, tmp_path)) >= least_agreement
    assert operator is None or fused_operator_counts(model)[operator] > 0


@pytest.mark.parametrize("mode", ["static", "hybrid", "weight-only"])
def test_report_is_true_of_the_file(network, tmp_path, mode):
    data = network.parent / "samples.npz"
    model = quantize(network, tmp_path, "--mode", mode, "--eval", data, "--report", tmp_path / "report.json")
    samples = [dict(zip(("x", "tokens"), pair, strict=True)) for pair in zip(*np.load(data).values(), strict=True)]
    pooled = []
    for run in (runner(session(network)), runner(session(model))):
        outputs = [run(sample) for sample in samples]
        pooled.append({name: [output[name] for output in outputs] for name in outputs[0]})
    reported = min(o["sqnr"] for o in json.loads((tmp_path / "report.json").read_text())["candidates"][0]["outputs"])
    assert worst_sqnr(*pooled) == pytest.approx(reported, abs=0.3)


def test_float_layer_is_not_quantized_at_load(network, tmp_path):
    (tmp_path / "recipe.json").write_text(json.dumps({"layers": [{"name": "c2", "mode": "weight-only"}]}))
    fused = fused_operator_counts(quantize(network, tmp_path, "--recipe", tmp_path / "recipe.json"))
    assert fused["Conv"] + fused["FusedConv"] >= 1


def test_tensorrt_profile_is_symmetric(network, tmp_path):
    graph = onnx.load(quantize(network, tmp_path, "--target", "tensorrt")).graph
    tensors = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    zero_points = [tensors[node.input[2]] for node in graph.node if node.op_type.endswith("uantizeLinear")]
    assert zero_points and all(z.dtype == np.int8 and not z.any() for z in zero_points)
    assert all(node.domain == "" for node in graph.node)


def test_full_range_is_refused_where_it_would_saturate(network, tmp_path):
    model = quantize(network, tmp_path, "--target", "onnxruntime-vnni")
    assert largest_dense_code(model) > 64
    result = attempt("convert", model, "-o", tmp_path / "default.onnx")
    assert result.returncode == 2 and "saturate" in result.stderr


def test_weight_only_bfm_converts(network, tmp_path):
    bitfold("quantize", network, "-o", tmp_path / "q.bfm", "--mode", "weight-only", "--bits", "4", "--block", "32")
    bitfold("convert", tmp_path / "q.bfm", "-o", tmp_path / "q.onnx")
    feeds = random_feeds(session(network))
    outputs = runner(session(tmp_path / "q.onnx", optimize=False))(feeds)
    assert worst_sqnr(run_bitfold(tmp_path / "q.bfm", feeds, tmp_path), outputs) >= 90


@needs_shared
@pytest.mark.parametrize("case", HARD_CASES, ids=lambda path: path.name)
def test_hard_case(case, tmp_path):
    model = tmp_path / "quantized.onnx"
    bitfold("quantize", case / "model.onnx", "-o", model, "--calibration", case / "calibration.npz")
    onnx.checker.check_model(model, full_check=True)
    loaded = session(model)
    assert hard_case_sqnr(case, runner(loaded), {x.name: len(x.shape) for x in loaded.get_inputs()}) >= 25


@needs_shared
@pytest.mark.parametrize("name", CLASSIFIERS)
def test_classifier(name, tmp_path):
    model = quantize_classifier(name, tmp_path / "quantized.onnx")
    onnx.checker.check_model(model, full_check=True)
    assert largest_dense_code(model) <= 64
    assert operator_counts(model)["Conv"] - fused_operator_counts(model)["QLinearConv"] <= 2
    images = list(classifier_images(name, 100))
    expected, actual = (
        [loaded.run(None, {loaded.get_inputs()[0].name: image})[0] for image in images]
        for loaded in (session(classifier(name)), session(model))
    )
    assert mean_kl(name, expected, actual) <= BEST_PEER_KL[name]
