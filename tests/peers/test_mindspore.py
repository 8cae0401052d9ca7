"""Reads the graphs and checkpoints that MindSpore writes, and compares the results with its own."""

import gzip
import json
import subprocess

import mindspore as ms
import numpy as np
import pytest
from mindspore import mint, nn, ops
from onnx_support import PROGRAM, ROOT, SHARED, attempt, bitfold, needs_shared, run_bitfold, sqnr
from PIL import Image

MODELS = SHARED / "models" / "mindspore"
LENET = MODELS / "lenet-official" / "lenet_ascend_v111_offical_cv_mnist_bs32_acc98.ckpt"
RANDOM = np.random.default_rng(0)


def normal(*shape):
    return RANDOM.normal(size=shape).astype(np.float32)


def randomized(network):
    for parameter in network.get_parameters():
        if not parameter.name.endswith(("minq", "maxq")):
            values = normal(*parameter.shape) / 3
            parameter.set_data(ms.Tensor(np.abs(values) + 0.5 if "variance" in parameter.name else values))
    return network.set_train(False)


def decibels(expected, model, feeds, folder):
    expected = [y.asnumpy() for y in (expected if isinstance(expected, tuple) else [expected])]
    actual = list(run_bitfold(model, feeds, folder).values())
    assert [y.shape for y in expected] == [y.shape for y in actual]
    return [sqnr(theirs, ours) for theirs, ours in zip(expected, actual, strict=True)]


TBNET_PATHS = {
    name: RANDOM.integers(4, size=(1, 39), dtype=np.int32)
    for name in ("relation1", "mid_entity", "relation2", "hist_item")
}
REAL_GRAPHS = {
    "mnist-mindir/mnist.mindir": {"x": normal(1, 1, 32, 32)},
    "mindir-samples/ori_net.mindir": {"x": normal(1, 1, 32, 32)},
    "mindir-samples/old_version_mindir_2.mindir": {
        "inputs": normal(1, 9, 10),
        "h": normal(1, 1, 50),
        "c": normal(1, 1, 50),
    },
    "tbnet-pair/tbnet.mindir": {"items": np.int32([7]), **TBNET_PATHS, "labels": np.float32([1])},
}


@needs_shared
@pytest.mark.parametrize("model", REAL_GRAPHS)
def test_real_graph_matches(model, tmp_path):
    feeds = REAL_GRAPHS[model]
    assert run_bitfold(MODELS / model, feeds, tmp_path)
    try:
        expected = nn.GraphCell(ms.load(str(MODELS / model)))(*map(ms.Tensor, feeds.values()))
    except (RuntimeError, ValueError, TypeError) as error:
        pytest.skip(f"this MindSpore no longer runs the file: {str(error)[:200]}")
    results = decibels(expected, MODELS / model, feeds, tmp_path)
    print(model, results)
    assert min(results) > 70


class Layers(nn.Cell):
    def __init__(self):
        super().__init__()
        self.layers = nn.CellList(
            [
                nn.Conv2d(4, 6, 4, 2, has_bias=True),
                nn.Conv2d(4, 4, 3, pad_mode="pad", padding=(0, 1, 2, 1), dilation=2, group=4),
                nn.Conv2dTranspose(4, 3, 3, 2),
                nn.Conv2dTranspose(4, 3, 3, 2, pad_mode="pad", padding=1),
                nn.BatchNorm2d(4),
                nn.GroupNorm(2, 4),
                nn.LayerNorm((10,)),
                nn.Dense(10, 3),
                mint.nn.Linear(10, 3),
                nn.PReLU(4),
                nn.AvgPool2d(3, 2, "same"),
                nn.MaxPool2d((2, 3), (2, 1), "same"),
                nn.AvgPool2d(3, 1, "pad", 1),
                nn.MaxPool2d(3, 2, "pad", 1),
                nn.AdaptiveAvgPool2d((2, 3)),
                *(unit() for unit in (nn.ReLU6, nn.HSwish, nn.HSigmoid, nn.LeakyReLU, nn.GELU, nn.SiLU, nn.ELU)),
            ]
        )
        self.lstm = nn.LSTM(10, 3, bidirectional=True)
        self.table = nn.Embedding(10, 3)

    def construct(self, x):
        first, second = ops.split(x, 2, 1)
        return tuple([layer(x) for layer in self.layers]) + (
            self.lstm(x[:, 0])[0],
            self.table(x.argmax(3)),
            ops.cat([second, first * 2], 1) / 3,
            ops.interpolate(x, size=(12, 15), mode="bilinear"),
            ops.interpolate(x, size=(12, 15), mode="nearest"),
            ops.pad(x, (1, 2, 0, 3), value=0.5),
            x[..., None, 7:2:-2][:, -1],
            x.mean((2, 3)) + x.sum(axis=(2, 3)) - ops.amax(x, (2, 3)),
            ops.softmax(x.reshape(2, -1, 5).transpose(0, 2, 1), 1),
            ops.tile(ops.clamp(x, -1.0, 0.5), (1, 2, 1, 1)),
            ops.adaptive_avg_pool2d(x[0], (1, 1)),
            (x > 0) * (x * 9).astype(ms.int32),
            ((x > 0) * x + 1) / 3,
            mint.sum(x > 0, 1),
            mint.mean((x * 9).astype(ms.int32), 1, dtype=ms.float32),
        )


def test_current_operators(tmp_path):
    network, x = randomized(Layers()), normal(2, 4, 9, 10)
    ms.export(network, ms.Tensor(x), file_name=str(tmp_path / "net"), file_format="MINDIR")
    results = decibels(network(ms.Tensor(x)), tmp_path / "net.mindir", {"x": x}, tmp_path)
    assert {index: value for index, value in enumerate(results) if not value > 70} == {}


class KeptSizes(nn.Cell):
    def construct(self, x):
        return (
            ops.adaptive_avg_pool2d(x, (None, 3)),
            ops.adaptive_avg_pool2d(x, (None, 1)),
            ops.adaptive_avg_pool2d(x, (None, None)),
            ops.adaptive_max_pool2d(x, (2, None)),
        )


@pytest.mark.parametrize("shape", [[2, 4, 9, 10], [2, 4, None, None], [4, None, 10]], ids=str)
def test_adaptive_pool_keeps_a_size_of_none(shape, tmp_path):
    x = normal(*[2, 4, 9, 10][-len(shape) :])
    example = ms.Tensor(shape=shape, dtype=ms.float32) if None in shape else ms.Tensor(x)
    ms.export(KeptSizes(), example, file_name=str(tmp_path / "net"), file_format="MINDIR")
    assert min(decibels(KeptSizes()(ms.Tensor(x)), tmp_path / "net.mindir", {"x": x}, tmp_path)) > 100


class Observer(nn.Cell):
    """Holds a range under the names that MindSpore 1's quantization cells use."""

    def __init__(self, low, high):
        super().__init__()
        self.minq = ms.Parameter(np.float32([low]), requires_grad=False)
        self.maxq = ms.Parameter(np.float32([high]), requires_grad=False)


class Block(nn.Cell):
    def __init__(self, channels):
        super().__init__()
        self.conv = nn.Conv2d(channels, 8, 3)
        self.conv.fake_quant_weight = Observer(-1.5, 1.5)
        self.norm = nn.BatchNorm2d(8)
        self.fake_quant_act = Observer(0, 6)

    def construct(self, x):
        return ops.relu6(self.norm(self.conv(x)))


class Classifier(nn.Cell):
    def __init__(self):
        super().__init__()
        self.fake_quant_input = Observer(-4, 4)
        self.features = nn.SequentialCell(Block(3), Block(8))
        self.head = nn.Dense(8 * 6 * 6, 5)

    def construct(self, x):
        return self.head(self.features(x).flatten(start_dim=1))


BLOCK = [
    {"op": "conv", "channels": 8, "kernel": 3, "padding": "same", "bias": False},
    {"op": "batch_norm"},
    {"op": "relu6"},
]
DESCRIPTION = {
    "inputs": [{"name": "x", "shape": [1, 3, 6, 6]}],
    "layers": [*BLOCK, *BLOCK, {"op": "flatten"}, {"op": "dense", "channels": 5}],
}


@pytest.mark.parametrize("options", [{}, {"crc_check": True}, {"format": "safetensors"}], ids=str)
@pytest.mark.parametrize("graph", ["net.json", "net.mindir"])
def test_checkpoint_with_ranges_fills_renamed_layers(graph, options, tmp_path):
    x = normal(1, 3, 6, 6)
    (tmp_path / "net.json").write_text(json.dumps(DESCRIPTION))
    plain = [layer for channels in (3, 8) for layer in (nn.Conv2d(channels, 8, 3), nn.BatchNorm2d(8), nn.ReLU6())]
    other = nn.SequentialCell(*plain, nn.Flatten(), nn.Dense(8 * 6 * 6, 5)).set_train(False)
    ms.export(other, ms.Tensor(x), file_name=str(tmp_path / "net"), file_format="MINDIR")
    network, checkpoint = randomized(Classifier()), tmp_path / f"weights.{options.get('format', 'ckpt')}"
    ms.save_checkpoint(network, str(checkpoint), append_dict={"epoch_num": 3}, **options)

    command = [PROGRAM, "convert", tmp_path / graph, "--checkpoint", checkpoint, "-o", tmp_path / "float.bfm"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    assert "<- features.1.norm.moving_variance" in result.stderr
    feeds = {"x" if graph == "net.json" else "input_data": x}
    assert decibels(network(ms.Tensor(x)), tmp_path / "float.bfm", feeds, tmp_path)[0] > 100

    bitfold("quantize", tmp_path / graph, "--checkpoint", checkpoint, "--mode", "static", "-o", tmp_path / "int8.bfm")
    assert 20 < decibels(network(ms.Tensor(x)), tmp_path / "int8.bfm", feeds, tmp_path)[0] < 70


def test_split_tensors_are_joined(tmp_path, monkeypatch):
    network, x = randomized(Classifier()), normal(1, 3, 6, 6)
    ms.save_checkpoint(network, str(tmp_path / "whole.ckpt"))
    monkeypatch.setattr(ms.train.serialization, "SLICE_SIZE", 1)
    ms.save_checkpoint(network, str(tmp_path / "split.ckpt"))
    assert (tmp_path / "split.ckpt").read_bytes().count(b"head.weight") > 1
    (tmp_path / "net.json").write_text(json.dumps(DESCRIPTION))
    bitfold("convert", tmp_path / "net.json", "--checkpoint", tmp_path / "split.ckpt", "-o", tmp_path / "net.bfm")
    assert decibels(network(ms.Tensor(x)), tmp_path / "net.bfm", {"x": x}, tmp_path)[0] > 100


def test_weights_beside_the_graph(tmp_path, monkeypatch):
    network, x = randomized(Classifier()), normal(1, 3, 6, 6)
    monkeypatch.setattr(ms.train.serialization, "TOTAL_SAVE", 1)
    ms.export(network, ms.Tensor(x), file_name=str(tmp_path / "net"), file_format="MINDIR")
    assert (tmp_path / "net_variables").is_dir()
    assert decibels(network(ms.Tensor(x)), tmp_path / "net_graph.mindir", {"x": x}, tmp_path)[0] > 100


def test_damage_and_encryption_are_named(tmp_path):
    ms.save_checkpoint(Classifier(), str(tmp_path / "secret.ckpt"), enc_key=b"0123456789abcdef")
    assert "encrypted" in attempt("inspect", tmp_path / "secret.ckpt").stderr
    ms.save_checkpoint(Classifier(), str(tmp_path / "checked.ckpt"), crc_check=True)
    contents = bytearray((tmp_path / "checked.ckpt").read_bytes())
    contents[len(contents) // 2] ^= 1
    (tmp_path / "damaged.ckpt").write_bytes(contents)
    assert "checksum" in attempt("inspect", tmp_path / "damaged.ckpt").stderr


@needs_shared
@pytest.mark.parametrize("path", sorted(MODELS.glob("*/*.ckpt")), ids=lambda path: path.parent.name)
def test_bare_checkpoint_is_listed(path):
    listing = bitfold("inspect", path, "--json")
    assert all(f'"{name}"' in listing for name in ms.load_checkpoint(str(path)))


@needs_shared
def test_lenet_keeps_its_accuracy_in_int8(tmp_path):
    def idx(name, header):
        return np.frombuffer(gzip.decompress((SHARED / "data/mnist" / name).read_bytes()), np.uint8, offset=header)

    digits, labels = idx("t10k-images-idx3-ubyte.gz", 16).reshape(-1, 28, 28), idx("t10k-labels-idx1-ubyte.gz", 8)
    resized = np.stack([Image.fromarray(digit).resize((32, 32), Image.Resampling.BILINEAR) for digit in digits])
    x = ((resized[:, None] / 255 - 0.1307) / 0.3081).astype(np.float32)
    np.save(tmp_path / "calibration.npy", x[-256:])
    np.save(tmp_path / "test.npy", x[:-256])
    options = ["--checkpoint", LENET, "--calibration", tmp_path / "calibration.npy"]
    bitfold("quantize", ROOT / "examples/lenet.json", *options, "-o", tmp_path / "lenet.bfm")
    bitfold("run", tmp_path / "lenet.bfm", "--data", tmp_path / "test.npy", "-o", tmp_path / "out.npz")
    accuracy = np.mean(np.load(tmp_path / "out.npz")["fc3"].argmax(-1).ravel() == labels[:-256])
    print(f"int8 LeNet: {accuracy:.2%}")
    assert accuracy >= 0.975
