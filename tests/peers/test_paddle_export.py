"""Runs bitfold's .pdmodel files on Paddle Inference, and through Paddle-Lite's optimizer."""

import json
import os
import subprocess

import numpy as np
import pytest
from onnx_support import HARD_CASES, IMAGENET, SHARED, attempt, bitfold, classifier_images, needs_shared, sqnr
from paddle import nn
from paddle.base.proto import framework_pb2
from paddle_support import (
    FORMS,
    IS_PADDLE_2,
    MODELS,
    assert_same_results,
    decibels,
    normal,
    predictor,
    run_paddle,
    save_program,
)
from PIL import Image, ImageDraw, ImageFont
from test_paddle_import import (
    REAL_MODELS,
    backward_slices,
    convolutions,
    detection,
    failures,
    normalizations,
    real_feeds,
    ties,
)

# The whole evaluation set takes minutes; PADDLE_TEST_IMAGES=1300 asks for it.
IMAGE_COUNT = int(os.environ.get("PADDLE_TEST_IMAGES", "24"))
# Paddle-Lite's package ends at Python 3.10, so it lives in an environment of its own.
LITE_PYTHON = os.environ.get("PADDLE_LITE_PYTHON")


def main_block(path):
    program = framework_pb2.ProgramDesc()
    program.ParseFromString(path.read_bytes())
    return program.blocks[0]


def operations(path):
    return [operation.type for operation in main_block(path).ops]


def activation_scales(path, operation_type, slot):
    block, stream, first_values = main_block(path), path.with_suffix(".pdiparams").read_bytes(), {}
    for name in sorted(x.name for x in block.vars if x.persistable and x.name not in ("feed", "fetch")):
        start = 20 + int.from_bytes(stream[16:20], "little")
        header = framework_pb2.VarType.TensorDesc.FromString(stream[20:start])
        size = int(np.prod(header.dims)) * (1 if header.data_type == framework_pb2.VarType.INT8 else 4)
        first_values[name], stream = stream[start : start + 4], stream[start + size :]
    names = [x.arguments[0] for op in block.ops if op.type == operation_type for x in op.inputs if x.parameter == slot]
    return np.frombuffer(b"".join(first_values[name] for name in names), np.float32)


@needs_shared
def test_learned_scales_survive_quantizing(tmp_path):
    source = MODELS / "slim-ocr-cls-v2/inference.pdmodel"
    bitfold("quantize", source, "--mode", "static", "-o", tmp_path / "out.pdmodel")
    learned = activation_scales(source, "fake_quantize_dequantize_moving_average_abs_max", "InScale")
    # The dense layer's input is rounded again, to the same codes, once it has the shape of an image.
    expected = [*learned, learned[-1]]
    np.testing.assert_allclose(activation_scales(tmp_path / "out.pdmodel", "quantize_linear", "Scale"), expected, 1e-6)


@needs_shared
@pytest.mark.parametrize("model", REAL_MODELS)
def test_float_export_of_a_real_model(model, tmp_path):
    # PNet squeezes away a batch of one, so the rank of its outputs is known only for a fixed batch.
    options = ["--input-shape", "image=1x3x12x12"] if "PNet" in model else []
    bitfold("convert", MODELS / model, "-o", tmp_path / "out.pdmodel", *options)
    assert min(decibels(tmp_path / "out.pdmodel", real_feeds(model), tmp_path, MODELS / model)) > 70


@pytest.mark.parametrize("family", [convolutions, normalizations, detection])
def test_float_export_of_layers(family, tmp_path):
    feeds = {"x": normal(2, 4, 9, 10)}
    source = save_program(tmp_path, "json", feeds, family)
    bitfold("convert", source, "-o", tmp_path / "out.pdmodel")
    assert failures(decibels(tmp_path / "out.pdmodel", feeds, tmp_path, source)) == {}


def test_float_export_of_backward_slices(tmp_path):
    feeds = {"x": normal(2, 4, 9, 10)}
    source = save_program(tmp_path, "json", feeds, lambda x: [x[:, 1:, ::-2, 6::-3], x[:, :, -2:1:-1]])
    bitfold("convert", source, "-o", tmp_path / "out.pdmodel")
    assert failures(decibels(tmp_path / "out.pdmodel", feeds, tmp_path, source)) == {}


@pytest.mark.parametrize("free", [(0,), (0, 2, 3)], ids=["fixed", "free"])
@pytest.mark.parametrize("family", [ties, backward_slices])
def test_float_export_of_what_releases_differ_on(family, free, tmp_path):
    feeds = {"x": normal(2, 4, 9, 10)}
    source = save_program(tmp_path, FORMS[0 if IS_PADDLE_2 else 1], feeds, family, free)
    bitfold("convert", source, "-o", tmp_path / "out.pdmodel")
    assert_same_results(tmp_path / "out.pdmodel", feeds, tmp_path, source)


@pytest.mark.parametrize("case", HARD_CASES, ids=lambda case: case.name)
def test_float_export_of_a_hard_case(case, tmp_path):
    bitfold("convert", case / "model.onnx", "-o", tmp_path / "out.pdmodel")
    ranks = {
        x["name"]: len(x["shape"]) for x in json.loads(bitfold("inspect", case / "model.onnx", "--json"))["inputs"]
    }
    feeds = {name: x[0] if x.ndim > ranks[name] else x[:1] for name, x in np.load(case / "test.npz").items()}
    assert min(decibels(tmp_path / "out.pdmodel", feeds, tmp_path, case / "model.onnx")) > 70


@pytest.mark.parametrize("options", [["--calibration"], ["--mode", "weight-only", "--symmetric", "--calibration"]])
def test_every_form_of_layer_is_quantized(options, tmp_path):
    feeds = {"x": normal(1, 4, 9, 10)}
    source = save_program(tmp_path, "json", feeds, convolutions)
    np.save(tmp_path / "x.npy", normal(16, 4, 9, 10, seed=1))
    bitfold("quantize", source, "-o", tmp_path / "out.pdmodel", *options, tmp_path / "x.npy")
    assert "dequantize_linear" in operations(tmp_path / "out.pdmodel")
    assert failures(decibels(tmp_path / "out.pdmodel", feeds, tmp_path), 60) == {}
    assert failures(decibels(tmp_path / "out.pdmodel", feeds, tmp_path, source), 30) == {}


@pytest.mark.parametrize("shape", [(24,), (5, 24), (3, 5, 24)], ids=str)
def test_dense_weights_survive_onednn(shape, tmp_path):
    def network(x):
        # Outputs of unlike magnitudes, so that one's scale does not suit another.
        weights = normal(24, 40) * np.geomspace(0.1, 1, 40, dtype=np.float32)
        weights[:, -1] *= 8
        return [nn.Linear(24, 40, nn.initializer.Assign(weights), nn.initializer.Uniform())(x)]

    feeds = {"x": normal(2, *shape)}
    source, path = save_program(tmp_path, FORMS[0 if IS_PADDLE_2 else 1], feeds, network), tmp_path / "out.pdmodel"
    np.save(tmp_path / "x.npy", normal(64, *shape, seed=1))
    bitfold("quantize", source, "-o", path, "--calibration", tmp_path / "x.npy")
    # Only integer weights are dequantized without being quantized first.
    assert operations(path).count("dequantize_linear") == operations(path).count("quantize_linear") + 1
    assert decibels(path, feeds, tmp_path, source)[0] > 25
    simulated, integer = (next(iter(run_paddle(predictor(path, int8), feeds).values())) for int8 in (False, True))
    assert sqnr(simulated, integer) > 50


def test_hybrid_is_refused(tmp_path):
    source = save_program(tmp_path, "json", {"x": normal(1, 4, 9, 10)}, convolutions)
    result = attempt("quantize", source, "-o", tmp_path / "out.pdmodel", "--mode", "hybrid")
    assert result.returncode == 2
    assert "hybrid" in result.stderr


def text_lines(count, seed):
    """Rendered words, every other line upside down."""
    random = np.random.default_rng(seed)
    words = [word for word in (SHARED / "data/wikitext-2/valid.txt").read_text()[:20000].split() if word.isalpha()]
    for index in range(count):
        image = Image.new("RGB", (192, 48), tuple(random.integers(170, 256, 3)))
        font = ImageFont.load_default(int(random.integers(24, 40)))
        ImageDraw.Draw(image).text((3, 2), " ".join(random.choice(words, 4)), tuple(random.integers(0, 90, 3)), font)
        yield (np.asarray(image.rotate(180 * (index % 2)), np.float32) / 127.5 - 1).transpose(2, 0, 1)[None]


@pytest.fixture(scope="module", params=["shufflenet-v2", "ocr-cls-v2"])
def int8_model(request, tmp_path_factory):
    """The float model, its int8 export, the input's name and samples."""
    folder, source = tmp_path_factory.mktemp("int8"), MODELS / request.param
    if request.param == "ocr-cls-v2":
        np.save(folder / "lines.npy", np.stack(list(text_lines(64, 0))))
        name, data, samples = "x", [folder / "lines.npy"], text_lines(IMAGE_COUNT, 1)
    else:
        data = [SHARED / "data/imagenet-calibration/images", "--mean", IMAGENET[0], "--std", IMAGENET[1]]
        name, samples = "image", classifier_images(request.param, IMAGE_COUNT)
    bitfold("quantize", source, "-o", folder / "int8.pdmodel", "--calibration", *data)
    return source, folder / "int8.pdmodel", name, np.stack(list(samples))


@needs_shared
def test_int8_agrees_with_our_runtime(int8_model, tmp_path):
    source, path, name, samples = int8_model
    np.save(tmp_path / "samples.npy", samples)
    results = {}
    for label, model in [("float", source), ("ours", path)]:
        bitfold("run", model, "--data", tmp_path / "samples.npy", "-o", tmp_path / "out.npz")
        (results[label],) = np.load(tmp_path / "out.npz").values()
    for label, engine in [("simulated", predictor(path)), ("oneDNN", predictor(path, int8=True))]:
        results[label] = np.stack([next(iter(run_paddle(engine, {name: x}).values())) for x in samples])
    # oneDNN rounds the results of ReLU to steps of half the size.
    for label, least_decibels in [("float", 15), ("simulated", 22), ("oneDNN", 18)]:
        agreement = np.mean(results[label].argmax(-1) == results["ours"].argmax(-1))
        print(source.name, label, f"{sqnr(results['ours'], results[label]):.1f} dB, agreement {agreement:.3f}")
        assert agreement >= 0.8
        assert sqnr(results["ours"], results[label]) > least_decibels


@needs_shared
@pytest.mark.skipif(not LITE_PYTHON, reason="PADDLE_LITE_PYTHON names no Python that has paddlelite")
def test_paddle_lite_picks_int8_kernels(int8_model, tmp_path):
    _, path, _, _ = int8_model
    script = f"""
from paddlelite.lite import Opt
opt = Opt()
opt.set_model_file({str(path)!r})
opt.set_param_file({str(path.with_suffix(".pdiparams"))!r})
opt.set_valid_places("arm")
opt.set_model_type("protobuf")
opt.set_optimize_out({str(tmp_path / "lite")!r})
opt.run()"""
    subprocess.run([LITE_PYTHON, "-c", script], check=True, capture_output=True)
    program = framework_pb2.ProgramDesc()
    program.MergeFromString((tmp_path / "lite" / "model").read_bytes())
    layers = [operation for operation in program.blocks[0].ops if "conv2d" in operation.type]
    kernels = [attribute.s for layer in layers for attribute in layer.attrs if "kernel_type" in attribute.name]
    integer = [kernel for kernel in kernels if "int8_out" in kernel or "fp32_out" in kernel]
    print(path, len(integer), "of", len(kernels), "convolutions have int8 kernels")
    assert len(integer) == len(kernels) > 0
