"""Runs bitfold's .mnn files on MNN itself. Only MNN's runtime is imported: its tools report usage."""

import os

import MNN
import numpy as np
import onnx
import onnx.parser
import pytest
from onnx_support import (
    CLASSIFIERS,
    HARD_CASES,
    SHARED,
    attempt,
    bitfold,
    classifier,
    classifier_images,
    mean_kl,
    needs_shared,
    quantize_classifier,
    worst_sqnr,
)

# The whole evaluation set takes minutes; MNN_TEST_IMAGES=1300 asks for it.
ALL_IMAGES = 1300
IMAGE_COUNT = int(os.environ.get("MNN_TEST_IMAGES", "8"))


def run_ours(model, data, folder):
    bitfold("run", model, "--data", data, "-o", folder / "ours.npz")
    return dict(np.load(folder / "ours.npz"))


def to_variable(array):
    if array.dtype == np.float32:
        return MNN.expr.const(np.ascontiguousarray(array), list(array.shape), MNN.expr.NCHW, MNN.expr.float)
    return MNN.expr.const(array.astype(np.int32), list(array.shape), MNN.expr.NCHW, MNN.expr.int)


def run_mnn(model, data, output_names, low_memory=False):
    """`data` has one array per input, whose first axis counts samples."""
    inputs = dict(np.load(data))
    runtime = MNN.nn.create_runtime_manager(({"backend": 0, "numThread": 1, "memory": 2 if low_memory else 0},))
    module = MNN.nn.load_module_from_file(str(model), list(inputs), list(output_names), runtime_manager=runtime)
    results = []
    for sample in zip(*inputs.values(), strict=True):
        outputs = module.forward([to_variable(array) for array in sample])
        results.append([np.array(output.read()).reshape(output.shape) for output in outputs])
    return {name: np.stack([row[i] for row in results]) for i, name in enumerate(output_names)}


def make_model(folder, shape, body, **weights):
    """Writes a model from `x` to `y` with a free batch, and data for it. A tuple is the shape of random weights."""
    random = np.random.default_rng(1)
    dims = ",".join(["N", *map(str, shape[1:])])
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 18]> g (float[{dims}] x) => (y) {{ {body} }}')
    for name, value in weights.items():
        is_shape = isinstance(value, tuple)
        array = random.normal(size=value) / np.sqrt(np.prod(value[1:])) if is_shape else np.array(value)
        array = array.astype(np.float32) if array.dtype.kind == "f" else array
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    onnx.save(onnx.shape_inference.infer_shapes(model), folder / "model.onnx")
    np.savez(folder / "data.npz", x=random.normal(size=(8, *shape)).astype(np.float32))
    return folder / "model.onnx", folder / "data.npz"


IMAGE = (2, 6, 9, 8)
POOL = "kernel_shape=[3,2], strides=[2,2]"
OPERATORS = {
    "max pool": (IMAGE, f"y = MaxPool<{POOL}, pads=[1,0,0,1]>(x)", {}),
    "ceil mode": (IMAGE, "y = MaxPool<kernel_shape=[3,3], strides=[2,2], ceil_mode=1>(x)", {}),
    "average pool": (IMAGE, f"y = AveragePool<{POOL}, pads=[0,1,2,1]>(x)", {}),
    "counted padding": (IMAGE, f"y = AveragePool<{POOL}, pads=[1,0,0,1], count_include_pad=1>(x)", {}),
    "pool 1-D": ((2, 6, 9), "a = MaxPool<kernel_shape=[2]>(x) y = GlobalAveragePool(a)", {}),
    "gate": (IMAGE, "a = GlobalMaxPool(x) b = HardSigmoid(a) c = Conv(x, w) y = Mul(b, c)", {"w": (6, 6, 1, 1)}),
    "activations": (IMAGE, "a = HardSwish(x) b = Tanh(a) c = LeakyRelu(b) d = Sigmoid(c) y = Softplus(d)", {}),
    "prelu": (IMAGE, "a = PRelu(x, s) y = PRelu(a, t)", {"s": (6, 1, 1), "t": (8,)}),
    "batch norm": (IMAGE, "y = BatchNormalization(x, a, a, a, v)", {"a": (6,), "v": [0.5] * 6}),
    "layer norm": (IMAGE, "y = LayerNormalization(x, a, a)", {"a": (8,)}),
    "softmax": (IMAGE, "a = Softmax<axis=1>(x) y = LogSoftmax(a)", {}),
    "product": (IMAGE, "t = Transpose<perm=[0,1,3,2]>(x) y = MatMul(x, t)", {}),
    "reduction": (IMAGE, "a = ReduceMax<keepdims=0>(x, i) y = ReduceSum(a, i)", {"i": [-1]}),
    "arg max": (IMAGE, "a = ArgMax<axis=1>(x) y = Cast<to=1>(a)", {}),
    "where": (IMAGE, "a = Less(x, z) b = Not(a) y = Where(b, x, w)", {"z": 0.25, "w": (6, 1, 1)}),
    "slice": (IMAGE, "y = Slice(x, s, e, a, t)", {"s": [-1, 1], "e": [-99, 2**62], "a": [1, 3], "t": [-2, 3]}),
    "gather": (IMAGE, "y = Gather<axis=-2>(x, i)", {"i": [[0, -1], [3, 3]]}),
    "pad": (IMAGE, "y = Pad(x, p, v)", {"p": [0, 0, 1, 2, 0, 1, 0, 1], "v": 1.5}),
    "split": (IMAGE, "a, b = Split<axis=1>(x, s) c = Concat<axis=1>(b, a) y = Flatten<axis=2>(c)", {"s": [1, 5]}),
    "nearest": (IMAGE, 'y = Resize<mode="nearest">(x, , s)', {"s": [1.0, 1, 2, 3]}),
    "linear": (IMAGE, 'y = Resize<mode="linear">(x, , s)', {"s": [1.0, 1, 1.5, 2]}),
    "corners": (
        IMAGE,
        'y = Resize<mode="linear", coordinate_transformation_mode="align_corners">(x, , s)',
        {"s": [1.0, 1, 2, 2]},
    ),
}

WIDE = (2, 40, 9, 8)
LAYERS = {
    "strided": (WIDE, "y = Conv<strides=[2,1], pads=[0,1,2,1]>(x, w, b)", {"w": (13, 40, 3, 2), "b": (13,)}),
    "dilated": (WIDE, "a = Conv<dilations=[2,1]>(x, w) y = Relu(a)", {"w": (13, 40, 3, 3)}),
    "grouped": (WIDE, "y = Conv<group=2>(x, w, b)", {"w": (6, 20, 3, 3), "b": (6,)}),
    "depthwise": (WIDE, "a = Conv<group=40>(x, w) y = Clip(a, l, h)", {"w": (40, 1, 3, 3), "l": -0.5, "h": 1.0}),
    "multiplier": (IMAGE, "y = Conv<group=6>(x, w)", {"w": (12, 1, 3, 3)}),
    "transposed": (
        WIDE,
        "y = ConvTranspose<group=2, strides=[2,2], pads=[1,0,1,1], output_padding=[1,0]>(x, w, b)",
        {"w": (40, 3, 3, 3), "b": (6,)},
    ),
    "1-D": ((2, 40, 9), "y = Conv<pads=[1,0]>(x, w)", {"w": (7, 40, 3)}),
    "dense": ((2, 5, 40), "a = MatMul(x, w) y = Add(a, b)", {"w": (40, 7), "b": (7,)}),
}


@pytest.mark.parametrize("name", [*OPERATORS, *LAYERS])
def test_float(name, tmp_path):
    shape, body, weights = (OPERATORS | LAYERS)[name]
    model, data = make_model(tmp_path, shape, body, **weights)
    bitfold("convert", model, "-o", tmp_path / "m.mnn")
    assert worst_sqnr(run_ours(model, data, tmp_path), run_mnn(tmp_path / "m.mnn", data, ["y"])) > 70


def quantize_wrapped(name, folder, *options):
    """Quantizes a layer between two others, since first and last layers are treated apart."""
    shape, body, weights = LAYERS[name]
    if len(shape) == 4:
        body = "p = Conv(x, first)" + body.replace("(x,", "(p,").replace("y =", "q =") + "y = Conv(q, last)"
        outputs = weights.get("b", weights["w"])[0]
        weights = weights | {"first": (shape[1], shape[1], 1, 1), "last": (9, outputs, 1, 1)}
    model, data = make_model(folder, shape, body, **weights)
    bitfold("quantize", model, "-o", folder / "m.mnn", "-o", folder / "m.bfm", "--calibration", data, *options)
    return model, data


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("bits", range(2, 9))
def test_packed_weights_in_both_memory_modes(name, bits, tmp_path):
    options = ["--symmetric" if bits % 2 else "--asymmetric", "--block", 16 if bits in (3, 4, 6) else 0]
    _, data = quantize_wrapped(name, tmp_path, "--mode", "weight-only", "--bits", bits, *options)
    ours = run_ours(tmp_path / "m.bfm", data, tmp_path)
    assert worst_sqnr(ours, run_mnn(tmp_path / "m.mnn", data, ours)) > 70
    assert worst_sqnr(ours, run_mnn(tmp_path / "m.mnn", data, ours, low_memory=True)) > 30


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize(("bits", "least_sqnr"), [(8, 27), (4, 13)])
def test_int8(name, bits, least_sqnr, tmp_path):
    model, data = quantize_wrapped(name, tmp_path, "--bits", bits)
    assert worst_sqnr(run_ours(model, data, tmp_path), run_mnn(tmp_path / "m.mnn", data, ["y"])) > least_sqnr


def test_int8_around_pooling_and_branches(tmp_path):
    body = """a = Conv(x, w) b = MaxPool<kernel_shape=[2,2]>(a) c = Conv(b, u) d = LeakyRelu(c) e = Add(b, d)
              f = Concat<axis=1>(e, b) g = Conv(f, v) h = AveragePool<kernel_shape=[2,2]>(g) y = Conv(h, t)"""
    square = (6, 6, 1, 1)
    model, data = make_model(tmp_path, IMAGE, body, w=square, u=square, v=(6, 12, 3, 3), t=square)
    bitfold("quantize", model, "-o", tmp_path / "m.mnn", "--calibration", data)
    assert worst_sqnr(run_ours(model, data, tmp_path), run_mnn(tmp_path / "m.mnn", data, ["y"])) > 27


def test_what_mnn_cannot_hold_is_refused(tmp_path):
    model, _ = make_model(tmp_path, IMAGE, "a = Round(x) y = CumSum(a, i)", i=1)
    result = attempt("convert", model, "-o", tmp_path / "m.mnn")
    assert result.returncode == 2 and "Round" in result.stderr and "CumSum" in result.stderr
    model, _ = make_model(tmp_path, IMAGE, "y = Conv(x, w)", w=(4, 6, 1, 1))
    result = attempt("quantize", model, "-o", tmp_path / "m.mnn", "--block", 24)
    assert result.returncode == 2 and "multiple of 16" in result.stderr
    assert not (tmp_path / "m.mnn").exists()


@needs_shared
@pytest.mark.parametrize("folder", HARD_CASES, ids=lambda folder: folder.name)
def test_hard_case(folder, tmp_path):
    expected = run_ours(folder / "model.onnx", folder / "test.npz", tmp_path)
    bitfold("convert", folder / "model.onnx", "-o", tmp_path / "float.mnn")
    assert worst_sqnr(expected, run_mnn(tmp_path / "float.mnn", folder / "test.npz", expected)) > 70
    bitfold("quantize", folder / "model.onnx", "-o", tmp_path / "int8.mnn", "--calibration", folder / "calibration.npz")
    assert worst_sqnr(expected, run_mnn(tmp_path / "int8.mnn", folder / "test.npz", expected)) > 25


def save_images(name, folder):
    input_name = onnx.load(classifier(name)).graph.input[0].name
    np.savez(folder / "data.npz", **{input_name: np.stack(list(classifier_images(name, IMAGE_COUNT)))})
    return folder / "data.npz"


def top1(scores):
    lines = sorted(line.split() for line in (SHARED / "data/imagenet-val/labels.txt").read_text().splitlines())
    return 100 * np.mean(scores.reshape(ALL_IMAGES, -1)[:, -1000:].argmax(axis=1) == [int(line[1]) for line in lines])


@needs_shared
@pytest.mark.parametrize("name", CLASSIFIERS)
@pytest.mark.parametrize("bits", [3, 4, 5, 6, 8])
def test_classifier_weights(name, bits, tmp_path):
    data = save_images(name, tmp_path)
    outputs = ["-o", tmp_path / "m.mnn", "-o", tmp_path / "m.bfm"]
    bitfold("quantize", classifier(name), *outputs, "--mode", "weight-only", "--bits", bits)
    ours = run_ours(tmp_path / "m.bfm", data, tmp_path)
    assert worst_sqnr(ours, run_mnn(tmp_path / "m.mnn", data, ours)) > 50


@needs_shared
@pytest.mark.parametrize("name", CLASSIFIERS)
@pytest.mark.parametrize("mode", ["hybrid", "static"])
def test_classifier_in_integers(name, mode, tmp_path):
    data = save_images(name, tmp_path)
    if mode == "static":
        quantize_classifier(name, tmp_path / "m.mnn", "-o", tmp_path / "m.bfm")
    else:
        bitfold("quantize", classifier(name), "-o", tmp_path / "m.mnn", "-o", tmp_path / "m.bfm")
    ((output, expected),) = run_ours(classifier(name), data, tmp_path).items()
    theirs = run_mnn(tmp_path / "m.mnn", data, [output], low_memory=mode == "hybrid")[output]
    assert mean_kl(name, expected, theirs) < 0.15
    # On a few images, top-1 is noise.
    if IMAGE_COUNT == ALL_IMAGES:
        ours = run_ours(tmp_path / "m.bfm", data, tmp_path)[output]
        print(f"{name}, {mode}: top-1 {top1(theirs):.1f} on MNN, {top1(ours):.1f} on bitfold")
        assert top1(theirs) >= top1(ours) - 1


@needs_shared
@pytest.mark.parametrize(
    ("model", "name", "shape"),
    [
        ("onnx/fastestdet", "input.1", (1, 3, 352, 352)),
        ("onnx/yunet", "input", (1, 3, 320, 320)),
        ("paddle/ocr-cls-v2", "x", (2, 3, 48, 192)),
        ("paddle/ocr-rec-v4", "x", (2, 3, 48, 104)),
    ],
)
def test_real_model_in_float(model, name, shape, tmp_path):
    data = tmp_path / "data.npz"
    np.savez(data, **{name: np.random.default_rng(1).random((1, *shape), np.float32)})
    bitfold("convert", SHARED / "models" / model, "-o", tmp_path / "m.mnn")
    ours = run_ours(SHARED / "models" / model, data, tmp_path)
    assert worst_sqnr(ours, run_mnn(tmp_path / "m.mnn", data, ours)) > 60
