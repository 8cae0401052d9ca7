"""ONNX models give the results in bitfold that they give in ONNX Runtime, and again once bitfold has written them."""

import numpy as np
import onnx
import pytest
from onnx_support import HARD_CASES, SHARED, bitfold, needs_shared, run_bitfold, sqnr, worst_sqnr
from onnxruntime import quantization
from onnxruntime_support import random_feeds, runner, session, write_model

REAL_MODELS = sorted([*SHARED.glob("models/onnx/*/*.onnx"), *SHARED.glob("models/imagenet/*/*.onnx")])

# What the node tests lack: other opsets, free dimensions, constant weights. Each is (opset, graph, weights).
GRAPHS = {
    "softmax over several axes": (11, "g (float[N,3,4] x) => (float[N,3,4] y) {y = Softmax(x)}", {}),
    "attributes that became inputs": (
        9,
        """g (float[N,3,6,6] x) => (float[N,?,?,?] y) {
            p = Pad<pads = [0, 0, 1, 2, 0, 0, 2, 1], value = 1.5>(x)
            s = Slice<starts = [1], ends = [-1], axes = [2]>(p)
            a, b = Split<axis = 1, split = [1, 2]>(s)
            m = ReduceMean<axes = [1]>(b)
            c = Clip<min = -0.5, max = 0.5>(m)
            f = Constant<value = float[4] {1, 1, 2, 3}>()
            t = Mul(a, c)
            y = Upsample<mode = "linear">(t, f)}""",
        {},
    ),
    "early resize that shrinks": (
        10,
        "g (float[1,2,9,9] x) => (float[1,2,?,?] y) <float[4] s = {1, 1, 0.6, 0.4}> {y = Resize(x, s)}",
        {},
    ),
    "resize along axes": (
        18,
        """g (float[N,2,4,5] x) => (float[N,2,?,?] y) <int64[2] s = {7, 9}> {
            y = Resize<axes = [3, 2], mode = "linear">(x, , , s)}""",
        {},
    ),
    "transposed convolution to a size": (
        13,
        """g (float[N,4,5,5] x) => (float[N,6,?,?] y) {
            y = ConvTranspose<group = 2, strides = [2, 2], output_shape = [10, 8]>(x, w, b)}""",
        {"w": (4, 3, 3, 3), "b": (6,)},
    ),
    "same padding on free sizes": (
        13,
        """g (float[1,3,H,W] x) => (float[1,3,?,?] y) {
            c = Conv<auto_pad = "SAME_LOWER", strides = [2, 2]>(x, w)
            y = ConvTranspose<auto_pad = "SAME_UPPER", strides = [2, 2]>(c, w)}""",
        {"w": (4, 3, 3, 3)},
    ),
    "normalizations": (
        21,
        """g (float[N,6,3,4] x) => (float[N,6,3,4] y) {
            a = GroupNormalization<num_groups = 3>(x, s, b)
            i = InstanceNormalization(a, b, s)
            n = LpNormalization<axis = 1>(i)
            y = Gelu<approximate = "tanh">(n)}""",
        {"s": (6,), "b": (6,)},
    ),
    "einsum": (
        18,
        """g (float[N,3,4,5] a, float[N,6,5] b) => (float[N,6,?,?] y) {
            y = Einsum<equation = "bhwc,bnc,hw->bnwh">(a, b, w)}""",
        {"w": (3, 4)},
    ),
    "recurrent layers both ways": (
        18,
        """g (float[T,3,4] x) => (float[T,2,3,5] y, float[2,3,5] h, float[2,3,5] c, float[T,2,3,5] z) {
            y, h, c = LSTM<direction = "bidirectional", hidden_size = 5>(x, w, r, b)
            z = GRU<direction = "bidirectional", hidden_size = 5, linear_before_reset = 1>(x, gw, gr, gb, , h)}""",
        {"w": (2, 20, 4), "r": (2, 20, 5), "b": (2, 40), "gw": (2, 15, 4), "gr": (2, 15, 5), "gb": (2, 30)},
    ),
    "grouped causal attention": (
        23,
        """g (float[2,3,32] q, float[2,3,16] k, float[2,2,4,8] past, int64[2,3] at) => (float[2,3,32] y) {
            r = RotaryEmbedding<num_heads = 4>(q, cos, sin, at)
            n = RMSNormalization(k, s)
            y, keys, values = Attention<is_causal = 1, q_num_heads = 4, kv_num_heads = 2>(r, n, k, , past, past)}""",
        {"cos": (3, 4), "sin": (3, 4), "s": (16,)},
    ),
    "conditional": (
        18,
        """g (float[N,4] x) => (float[N,4] y) <float zero = {0}> {
            s = ReduceSum<keepdims = 0>(x)
            positive = Greater(s, zero)
            y = If(positive) <then_branch = a () => (float[N,4] p) {p = MatMul(x, w)},
                              else_branch = b () => (float[N,4] q) {q = Sub(x, s)}>}""",
        {"w": (4, 4)},
    ),
    "functions": (
        18,
        """g (float[N,4] x) => (float[N,4] y) {a = local.Twice<slope = 0.3>(x) y = local.Twice<slope = 0.1>(a)}
        <domain: "local", opset_import: ["": 18, "local": 1]>
        Twice<slope>(x) => (y) {a = local.Once<rate: float = @slope>(x) y = Add(a, x)}
        <domain: "local", opset_import: ["": 18]>
        Once<rate>(x) => (y) {y = LeakyRelu<alpha: float = @rate>(x)}""",
        {},
    ),
    "lists": (
        18,
        """g (float[N,5] x) => (float[2,N,2] y) <int64[3] sizes = {2, 1, 2}, int64 last = {-1}, int64 first = {0}> {
            s = SplitToSequence<axis = 1>(x, sizes)
            a = SequenceAt(s, last)
            b = SequenceAt(s, first)
            t = SequenceConstruct(a, b)
            y = ConcatFromSequence<axis = 0, new_axis = 1>(t)}""",
        {},
    ),
    "unsorted nodes and fused operators": (
        18,
        """g (float[N,3,8] x) => (float[N,3,8] y) {
            y = com.microsoft.SkipLayerNormalization<epsilon = 0.001>(a, x, s, b, s)
            a = com.microsoft.BiasGelu(x, b)}""",
        {"s": (8,), "b": (8,)},
    ),
}


def assert_matches(model, folder, free_size, least):
    loaded = session(model)
    feeds = random_feeds(loaded, free_size)
    expected = runner(loaded)(feeds)
    for name, actual in run_bitfold(model, feeds, folder).items():
        # ONNX Runtime's sigmoid is only good to 2e-7, which is noise in scores that are all near 0.
        assert sqnr(expected[name], actual) >= least or np.abs(expected[name] - actual).max() < 3e-7
    bitfold("convert", model, "-o", folder / "exported.onnx")
    onnx.checker.check_model(folder / "exported.onnx", full_check=True)
    assert worst_sqnr(expected, runner(session(folder / "exported.onnx"))(feeds)) >= least


@pytest.mark.parametrize("name", GRAPHS)
def test_graph(name, tmp_path):
    opset, text, weights = GRAPHS[name]
    model = write_model(tmp_path / "model.onnx", text, weights, opset)
    for free_size in (3, 8):
        assert_matches(model, tmp_path, free_size, 90)


@needs_shared
@pytest.mark.parametrize("model", REAL_MODELS, ids=lambda path: path.parent.name)
def test_real_model(model, tmp_path):
    assert_matches(model, tmp_path, 48 if "ocr" in model.parent.name else 1, 80)


@needs_shared
@pytest.mark.parametrize("case", HARD_CASES, ids=lambda path: path.name)
def test_hard_case(case, tmp_path):
    bitfold("run", case / "model.onnx", "--data", case / "test.npz", "-o", tmp_path / "outputs.npz")
    outputs = np.load(tmp_path / "outputs.npz")
    for name, expected in np.load(case / "expected.npz").items():
        assert sqnr(expected, outputs[name].reshape(expected.shape)) >= 80


class Samples(quantization.CalibrationDataReader):
    def __init__(self, loaded):
        self.samples = (random_feeds(loaded, seed=seed) for seed in range(8))

    def get_next(self):
        return next(self.samples, None)


def static(**options):
    return lambda model, output: quantization.quantize_static(model, output, Samples(session(model)), **options)


UNSIGNED = {"activation_type": quantization.QuantType.QUInt8, "weight_type": quantization.QuantType.QUInt8}
QUANTIZERS = {
    "qdq": static(per_channel=True),
    "qdq unsigned": static(per_channel=True, **UNSIGNED),
    "qdq on float weights": static(extra_options={"AddQDQPairToWeight": True}),
    "qdq 16-bit": static(activation_type=quantization.QuantType.QUInt16),
    "qdq 4-bit": static(per_channel=True, weight_type=quantization.QuantType.QInt4),
    "operators": static(quant_format=quantization.QuantFormat.QOperator, **UNSIGNED),
    "dynamic": lambda model, output: quantization.quantize_dynamic(model, output, weight_type=UNSIGNED["weight_type"]),
}


@pytest.mark.parametrize("name", QUANTIZERS)
def test_model_quantized_by_onnxruntime(name, tmp_path):
    text = """g (float[1,8,6,6] x) => (float[1,10] y) {
        c = Conv<pads = [1, 1, 1, 1]>(x, w, b)
        r = Relu(c)
        a = Add(r, x)
        f = Flatten(a)
        y = MatMul(f, m)}"""
    model = write_model(tmp_path / "model.onnx", text, {"w": (8, 8, 3, 3), "b": (8,), "m": (288, 10)}, 21)
    QUANTIZERS[name](model, tmp_path / "quantized.onnx")
    loaded = session(tmp_path / "quantized.onnx", optimize=False)
    feeds = random_feeds(loaded)
    # Far above the 35 dB that quantization itself leaves.
    assert worst_sqnr(runner(loaded)(feeds), run_bitfold(tmp_path / "quantized.onnx", feeds, tmp_path)) >= 60
