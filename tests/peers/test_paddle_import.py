"""Reads Paddle's files, and compares the float results with Paddle Inference's."""

import itertools
import json

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from onnx_support import attempt, bitfold, needs_shared, run_bitfold, sqnr
from paddle import nn
from paddle.vision import ops
from paddle_support import FORMS, IS_PADDLE_2, MODELS, assert_same_results, decibels, normal, picture, save_program

LINE, PAGE, PHOTO = "text-images/en_rec.jpg", "text-images/en.jpg", "objects/1.jpg"
REAL_MODELS = {
    "facemask-ssd/__model__": ("data", PHOTO, 260, 260),
    "mtcnn-fluid/ONet/__model__": ("image", PHOTO, 48, 48),
    "mtcnn-fluid/PNet/__model__": ("image", PHOTO, 12, 12),
    "mtcnn-fluid/RNet/__model__": ("image", PHOTO, 24, 24),
    "ocr-cls-v2/inference.pdmodel": ("x", LINE, 48, 192),
    "ocr-det-v4/inference.pdmodel": ("x", PAGE, 160, 224),
    "ocr-rec-crnn-french/inference.pdmodel": ("x", LINE, 32, 100),
    "ocr-rec-v4/inference.pdmodel": ("x", LINE, 48, 200),
    "pir-textline-ori/inference.json": ("x", LINE, 80, 160),
    "ppyolo-tiny/model.pdmodel": ("image", PHOTO, 320, 320),
    "shufflenet-v2/__model__": ("image", PHOTO, 224, 224),
}


def real_feeds(model):
    name, *image = REAL_MODELS[model]
    feeds = {name: picture(*image)}
    if model.startswith("ppyolo"):
        feeds |= {"scale_factor": np.float32([[0.5, 0.8]]), "im_shape": np.float32([[320, 320]])}
    return feeds


@needs_shared
@pytest.mark.parametrize("model", REAL_MODELS)
def test_real_model_matches(model, tmp_path):
    results = decibels(MODELS / model, real_feeds(model), tmp_path, (MODELS / model).parent)
    print(model, results)
    assert min(results) > 70


@needs_shared
def test_quantization_aware_model_matches(tmp_path):
    path = MODELS / "slim-ocr-cls-v2/inference.pdmodel"
    results = [decibels(path, {"x": normal(1, 3, 32, 100, seed=seed) / 2}, tmp_path)[0] for seed in range(8)]
    print(results)
    # A sum that differs in its last bit can round to the next code, and that spreads through the later layers.
    assert max(results) > 70
    assert min(results) > 15


@needs_shared
@pytest.mark.parametrize("folder", sorted(path for path in MODELS.glob("graphs-only/*") if path.is_dir()), ids=str)
def test_graph_without_weights_is_listed_and_lacks_only_them(folder, tmp_path):
    assert json.loads(bitfold("inspect", folder, "--json"))
    result = attempt("convert", folder, "-o", tmp_path / "model.bfm")
    assert result.returncode == 2
    assert "--checkpoint" in result.stderr


def convolutions(x):
    last = x.transpose([0, 2, 3, 1])
    return [
        nn.Conv2D(4, 6, 3, 2, [0, 1, 2, 1], groups=2)(x),
        nn.Conv2D(4, 4, 4, 2, "SAME", groups=4)(x),
        nn.Conv2D(4, 3, 3, 1, "VALID", dilation=2)(x),
        nn.Conv2D(4, 3, 3, 1, 1, data_format="NHWC")(last),
        nn.Conv1D(9, 3, 3, padding=1)(x[:, 0]),
        nn.Conv2DTranspose(4, 6, 3, 2, 1, output_padding=1, groups=2)(x),
        nn.Conv2DTranspose(4, 4, 3, 2, 1)(x, output_size=[18, 20]),
        nn.Conv2DTranspose(4, 2, 4, 2, "SAME")(x),
        nn.Linear(10, 5)(x),
    ]


def pools(x):
    return [
        F.max_pool2d(x, 3, 2, 1, ceil_mode=True),
        F.max_pool2d(x, 2, 2, "SAME"),
        F.avg_pool2d(x, 3, 2, 1),
        F.avg_pool2d(x, 3, 2, 1, exclusive=False, ceil_mode=True),
        F.avg_pool2d(x, 2, data_format="NHWC"),
        F.adaptive_avg_pool2d(x, [4, 3]),
        F.adaptive_avg_pool2d(x, 1),
        F.adaptive_max_pool2d(x, 2),
        F.max_pool3d(x.unsqueeze(1), 2),
    ]


def resamplers(x):
    outputs = [F.interpolate(x, scale_factor=scale) for scale in (2, 1.7)] + [F.interpolate(x, [13, 7])]
    for mode, corners, align_mode in [("bilinear", False, 0), ("bilinear", False, 1), ("bilinear", True, 0)]:
        outputs += [F.interpolate(x, None, 1.7, mode, corners, align_mode)]
        outputs += [F.interpolate(x, [13, 1], None, mode, corners, align_mode)]
    grid = x[:, :2].transpose([0, 2, 3, 1])
    return [
        *outputs,
        F.interpolate(x, [12, 14], mode="bicubic"),
        F.interpolate(x, paddle.shape(x)[2:] * 2, mode="bilinear"),
        *(F.grid_sample(x, grid, padding_mode=mode, align_corners=False) for mode in ("zeros", "border", "reflection")),
        F.pixel_shuffle(x, 2),
        F.channel_shuffle(x, 2),
        *(F.pad(x, [1, 2, 0, 3], mode, 0.5) for mode in ("constant", "reflect", "replicate", "circular")),
        F.pad(x, [0, 0, 1, 0, 2, 1, 0, 1]),
    ]


def normalizations(x):
    def random(*shape, low=-1):
        return paddle.create_parameter(shape, "float32", default_initializer=nn.initializer.Uniform(low, 1))

    return [
        F.batch_norm(x, random(4), random(4, low=0.1), random(4), random(4), epsilon=0.001),
        F.layer_norm(x, [9, 10], random(90), random(90)),
        F.layer_norm(x, 10),
        nn.GroupNorm(2, 4, weight_attr=nn.initializer.Uniform(), bias_attr=nn.initializer.Uniform())(x),
        F.instance_norm(x, weight=random(4), bias=random(4)),
        F.normalize(x),
        F.prelu(x, random(4)),
        F.dropout(x, 0.3, training=False, mode="downscale_in_infer"),
    ]


def elementwise(x):
    units = [
        F.relu6,
        F.hardswish,
        F.hardsigmoid,
        F.hardtanh,
        F.silu,
        F.swish,
        F.mish,
        F.gelu,
        F.elu,
        F.selu,
        F.softplus,
    ]
    others = [F.log_softmax, paddle.erf, paddle.sign, paddle.round, paddle.square, paddle.cumsum, paddle.argsort]
    whole = (x * 9).astype("int64")
    return [
        *(function(x * 3) for function in units + others),
        F.celu(x, 0.5),
        F.celu(x, -2.0),
        F.leaky_relu(x, 0.3),
        paddle.rsqrt(x.abs() + 1) ** 1.5,
        paddle.scale(x, 2, 3, bias_after_scale=False),
        paddle.clip(x, -0.2, x.mean() + 0.5),
        paddle.where(x > 0.3, x, x.max(axis=1, keepdim=True)),
        paddle.logical_and(x <= 0.5, x != 0).any(axis=-1),
        whole // 4,
        whole % 4,
        x.sum(axis=[1, 3]),
        (x > 0).sum(),
        x.argmax(axis=2),
        *paddle.topk(x, 3),
        paddle.matmul(x, x, transpose_x=True),
    ]


def movements(x):
    indices = paddle.assign(np.array([2, 0, 2]))
    return [
        *paddle.split(x, [1, -1, 2], axis=2),
        *paddle.chunk(x, 2, axis=-1),
        paddle.stack(paddle.unbind(x, 1)[::-1], axis=-1),
        x[:, 1:, 7:1:-2, -1],
        x[:, :, ::-2, 6::-3],
        x.flatten(1, 2).unsqueeze([0, -1]).squeeze(-1),
        x.reshape([paddle.shape(x)[0], 0, -1]),
        x[:, :1].expand([2, -1, 3, -1, -1]),
        x.tile([2, 1]),
        x.flip([1, 3]),
        x.roll([1, -3], [1, 2]),
        paddle.gather(x, indices, axis=3),
        paddle.index_select(x, indices, axis=1),
        paddle.gather_nd(x, paddle.nonzero(x > 1.5)),
        paddle.take_along_axis(x, x.argsort(axis=2), 2, broadcast=False),
        nn.Embedding(4, 3, padding_idx=2)(x.argmax(axis=1)),
        F.one_hot(x.argmin(axis=1), 4),
        paddle.add_n(paddle.meshgrid(paddle.arange(3, dtype="float32"), paddle.linspace(0, 1, 5))),
        paddle.full_like(x, 2) + paddle.full([paddle.shape(x)[0], 1, 1, 1], 3.0),
    ]


def recurrences(x):
    steps = x[:, 0]
    lstm, (h, c) = nn.LSTM(10, 6, 2, "bidirect")(steps)
    lengths = (x[:, 0, 0, 0] > 0).astype("int32") * 4 + 5
    return [
        lstm,
        h,
        c,
        *nn.GRU(10, 5, direction="bidirect")(steps, sequence_length=lengths),
        nn.SimpleRNN(10, 4)(steps)[0],
    ]


def detection(x):
    head = nn.Conv2D(4, 16, 1)(x)
    size = paddle.assign(np.array([[200, 300], [150, 100]], np.int32))
    priors, variances = ops.prior_box(x, x.tile([4, 4]), [4.0, 8.0], [9.0, 12.0], [2.0, 3.0], flip=True, clip=True)
    codes = x.reshape([0, -1, 4])
    return [
        *ops.yolo_box(head, size, [10, 14, 30, 25], 3, 0.4, 8, scale_x_y=1.1),
        *ops.yolo_box(head, size, [10, 14, 30, 25], 2, 0.4, 8, clip_bbox=False, iou_aware=True),
        priors,
        variances,
        ops.prior_box(x, x, [4.0], [9.0], [2.0], steps=[3.0, 2.0], min_max_aspect_ratios_order=True)[0],
        ops.box_coder(priors.reshape([-1, 4])[:90], [0.1, 0.1, 0.2, 0.2], codes, "decode_center_size", False),
    ]


FAMILIES = [convolutions, pools, resamplers, normalizations, elementwise, movements, detection]


def skip_unless_written(form, family=None):
    """Paddle 2 writes no JSON, and Paddle 3 can no longer put some operators into a ProgramDesc."""
    if (
        form == "json"
        if IS_PADDLE_2
        else form == "pdmodel" and family in (None, resamplers, normalizations, elementwise, movements)
    ):
        pytest.skip(f"Paddle {paddle.__version__} cannot write this program as {form}")


def failures(results, floor=80):
    return {index: round(value) for index, value in enumerate(results) if not value > floor}


@pytest.mark.parametrize(("family", "form"), [*itertools.product(FAMILIES, FORMS), (recurrences, "pdmodel")])
def test_operators(family, form, tmp_path):
    skip_unless_written(form, family)
    feeds = {"x": normal(2, 4, 9, 10)}
    assert failures(decibels(save_program(tmp_path, form, feeds, family), feeds, tmp_path)) == {}


def ties(x):
    return [paddle.round(paddle.floor(x * 8) / 2), paddle.round(x * 0 + 0.49999997), paddle.round(x * 3)]


def backward_slices(x):
    zero = (x.sum() * 0).astype("int32").reshape([1])
    bounds = [(9, -10), (9, -11), (-2, -99), (99, 1), (-3, 2)]
    if IS_PADDLE_2:
        bounds += [(9, -1), (-99, -1)]
    return [
        *(paddle.strided_slice(x, [3], [start], [end], [step]) for start, end in bounds for step in (-1, -3)),
        *(paddle.strided_slice(x, [2, 3], [1, zero + start], [zero + 8, zero + end], [2, -1]) for start, end in bounds),
    ]


def empty_windows(x):
    # Kernel, stride and padding, which leave an empty window along neither axis, one or both.
    windows = [(2, 2, 1), (1, 2, 0), (1, 4, 0), (2, 4, 1), (2, 5, 1), (3, 3, 1), (2, 3, 1), (2, 6, 1)]
    return [
        *(F.max_pool2d(x, *window, ceil_mode=True) for window in windows),
        *(F.avg_pool2d(x, *window, ceil_mode=True, exclusive=flag) for window in windows for flag in (True, False)),
        F.max_pool2d(x, 2, 2, 1, ceil_mode=True, return_mask=True)[0],
        F.avg_pool2d(x, 2, 2, 1, ceil_mode=True, data_format="NHWC"),
        *(F.max_pool2d(x, 2, 2, 3, ceil_mode=flag) for flag in (True, False)),
        F.avg_pool2d(x, 2, 2, 3, ceil_mode=True, exclusive=False),
        F.max_pool3d(x.unsqueeze(1), 2, 3, 1, ceil_mode=True),
        F.avg_pool3d(x.unsqueeze(1), 2, 3, 1, ceil_mode=True),
    ]


def single_cells(x):
    return [
        *(F.interpolate(x, size, mode="bicubic") for size in ([1, 1], [1, 7], [12, 1])),
        F.interpolate(x, [1, 1], mode="bicubic", align_corners=True),
        F.interpolate(x, scale_factor=[0.15, 0.5], mode="bicubic"),
        F.interpolate(x, paddle.shape(x)[2:] - 8, mode="bicubic"),
        F.interpolate(x, [1, 1], mode="bilinear"),
        F.interpolate(x.sum(1), [1], mode="linear", data_format="NCW"),
        F.interpolate(x.unsqueeze(1), [1, 3, 1], mode="trilinear", data_format="NCDHW"),
    ]


@pytest.mark.parametrize("free", [(0,), (0, 2, 3)], ids=["fixed", "free"])
@pytest.mark.parametrize("family", [ties, backward_slices, empty_windows, single_cells])
def test_edge_cases_follow_the_installed_release(family, free, tmp_path):
    feeds = {"x": normal(2, 4, 9, 10)}
    path = save_program(tmp_path, FORMS[0 if IS_PADDLE_2 else 1], feeds, family, free)
    assert_same_results(path, feeds, tmp_path)


def test_recurrent_layer_in_json(tmp_path):
    """Paddle Inference cannot load such a file, so the layer itself gives the expected result."""
    skip_unless_written("json")
    paddle.disable_static()
    layer, x = nn.LSTM(4, 3, 2, "bidirect"), normal(2, 5, 4)
    layer.eval()
    expected = layer(paddle.to_tensor(x))[0].numpy()
    paddle.jit.save(layer, str(tmp_path / "model"), [paddle.static.InputSpec([-1, 5, 4], name="x")])
    assert sqnr(expected, run_bitfold(tmp_path / "model.json", {"x": x}, tmp_path)["fetch_name_0"]) > 80


@pytest.mark.parametrize("form", FORMS)
def test_both_branches_of_a_conditional_run(form, tmp_path):
    skip_unless_written(form)

    def branches(x):
        layer = nn.Linear(5, 5)

        def inner():
            return paddle.static.nn.cond(x.max() > 20, lambda: x * 2, lambda: layer(x))

        return [paddle.static.nn.cond(x.mean() > 0, inner, lambda: F.relu(-x)) + 1]

    x = normal(2, 5)
    path = save_program(tmp_path, form, {"x": x}, branches)
    for shift in (-3, 3, 30):
        assert failures(decibels(path, {"x": x + shift}, tmp_path)) == {}


@pytest.mark.parametrize("form", FORMS)
def test_loop_is_refused_by_name_and_still_listed(form, tmp_path):
    skip_unless_written(form)

    def loop(x):
        return paddle.static.nn.while_loop(lambda y: y.sum() < 100, lambda y: [y * 2], [x])

    path = save_program(tmp_path, form, {"x": normal(2, 5)}, loop)
    result = attempt("convert", path, "-o", tmp_path / "model.bfm")
    assert result.returncode == 2
    assert "while" in result.stderr
    assert "while" in bitfold("inspect", path)


def test_parameter_file_fills_a_description(tmp_path):
    def network(x):
        return [nn.Linear(8, 8)(F.relu(nn.Conv2D(3, 2, 3)(x)).flatten(1))]

    feeds = {"x": normal(1, 3, 4, 4)}
    path = save_program(tmp_path, "pdmodel", feeds, network)
    layers = [
        {"op": "conv", "channels": 2, "kernel": 3},
        {"op": "relu"},
        {"op": "flatten"},
        {"op": "dense", "channels": 8},
    ]
    (tmp_path / "net.json").write_text(json.dumps({"inputs": [{"name": "x", "shape": [1, 3, 4, 4]}], "layers": layers}))
    (tmp_path / "map.json").write_text('{"ignore": "create_parameter*"}')
    options = ["--checkpoint", path.with_suffix(".pdiparams"), "--name-map", tmp_path / "map.json"]
    bitfold("convert", tmp_path / "net.json", *options, "-o", tmp_path / "net.bfm")
    ours, theirs = (next(iter(run_bitfold(model, feeds, tmp_path).values())) for model in (tmp_path / "net.bfm", path))
    np.testing.assert_allclose(ours, theirs, atol=1e-5)
