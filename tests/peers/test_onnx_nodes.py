"""ONNX's own node tests, from Debian's libonnx-testdata: each is right or refused, and stays right when exported."""

import re
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator
from onnx_support import attempt, bitfold, run_bitfold, save_sample
from onnxruntime_support import runner, session

CASES = Path("/usr/share/libonnx-testdata/data/node")
# ONNX Runtime contradicts these vectors too.
CONTRADICTED = re.compile(r"resize_downsample_scales_.*_align_corners")


def read_tensors(case, kind, declarations):
    tensors = {}
    for index, declared in enumerate(declarations):
        path = case / "test_data_set_0" / f"{kind}_{index}.pb"
        tensors[declared.name] = onnx.numpy_helper.to_array(onnx.load_tensor(path))
    return tensors


def has_plain_types(graph):
    kinds = onnx.TensorProto
    plain = {kinds.FLOAT, kinds.INT64, kinds.INT32, kinds.BOOL, kinds.UINT8, kinds.INT8}
    return all(declared.type.tensor_type.elem_type in plain for declared in [*graph.input, *graph.output])


def assert_same(expected, actual):
    for name, array in expected.items():
        assert (actual[name].dtype, actual[name].shape) == (array.dtype, array.shape)
        np.testing.assert_allclose(actual[name], array, rtol=1e-3, atol=1e-5)


def runs_right(case, graph, folder):
    """False if the case is refused."""
    feeds, expected = read_tensors(case, "input", graph.input), read_tensors(case, "output", graph.output)
    data = save_sample(folder / "in.npz", feeds)
    result = attempt("run", case / "model.onnx", "--data", data, "-o", folder / "out.npz")
    if result.returncode == 2:
        return False
    assert result.returncode == 0, result.stderr
    assert_same(expected, {name: array[0] for name, array in np.load(folder / "out.npz").items()})
    bitfold("convert", case / "model.onnx", "-o", folder / "exported.onnx")
    onnx.checker.check_model(folder / "exported.onnx")
    assert_same(expected, runner(session(folder / "exported.onnx"))(feeds))
    return True


@pytest.mark.skipif(not CASES.is_dir(), reason="libonnx-testdata is not installed")
def test_node_vectors(tmp_path):
    passed, refused, wrong = [], [], {}
    for case in sorted(CASES.iterdir()):
        graph = onnx.load(case / "model.onnx").graph
        if not has_plain_types(graph) or CONTRADICTED.search(case.name):
            continue
        try:
            (passed if runs_right(case, graph, tmp_path) else refused).append(case.name)
        except Exception as error:
            wrong[case.name] = " ".join(str(error).split())[:300]
    print(f"{len(passed)} passed, {len(refused)} refused:", *refused)
    assert not wrong, "\n".join(f"{name}: {why}" for name, why in wrong.items())
    assert len(passed) >= 650


def one_node(folder, node, feeds, initializers=()):
    kind = onnx.helper.np_dtype_to_tensor_dtype(feeds["x"].dtype)
    x = onnx.helper.make_tensor_value_info("x", kind, feeds["x"].shape)
    y = onnx.helper.make_tensor_value_info("y", kind, [None] * feeds["x"].ndim)
    graph = onnx.helper.make_graph([node], "node", [x], [y], initializers)
    model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 20)], ir_version=9)
    onnx.save(model, folder / "node.onnx")
    return folder / "node.onnx"


def test_maximum_of_no_truth_values_is_false(tmp_path):
    """ONNX Runtime refuses this, so the reference evaluator decides."""
    feeds, axes = {"x": np.zeros((2, 0, 4), bool)}, onnx.numpy_helper.from_array(np.int64([1]), "axes")
    path = one_node(tmp_path, onnx.helper.make_node("ReduceMax", ["x", "axes"], ["y"]), feeds, [axes])
    assert_same({"y": ReferenceEvaluator(str(path)).run(None, feeds)[0]}, run_bitfold(path, feeds, tmp_path))


def test_cells_that_ceil_mode_adds_are_not_counted_as_padding(tmp_path):
    """The reference evaluator and one of ONNX's vectors count them. ONNX Runtime does not."""
    feeds = {"x": np.random.default_rng(0).normal(size=(1, 1, 14, 14, 14)).astype(np.float32)}
    window = {"kernel_shape": [5] * 3, "strides": [3] * 3, "dilations": [2] * 3}
    node = onnx.helper.make_node("AveragePool", ["x"], ["y"], ceil_mode=1, count_include_pad=1, **window)
    path = one_node(tmp_path, node, feeds)
    assert_same(runner(session(path))(feeds), run_bitfold(path, feeds, tmp_path))
