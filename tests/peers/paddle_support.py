"""Saves small programs with Paddle, and runs models on Paddle Inference."""

import contextlib

import numpy as np
import paddle
from onnx_support import SHARED, run_bitfold, sqnr
from paddle import inference
from PIL import Image

MODELS = SHARED / "models" / "paddle"
IS_PADDLE_2 = paddle.__version__.startswith("2.")
FORMS = ["pdmodel", "json"]


def predictor(path, int8=False):
    if path.name == "__model__":
        combined = path.with_name("__params__")
        config = inference.Config(str(path), str(combined)) if combined.exists() else inference.Config(str(path.parent))
    else:
        config = inference.Config(str(path), str(path.with_suffix(".pdiparams")))
    config.disable_glog_info()
    config.set_cpu_math_library_num_threads(1)
    if not IS_PADDLE_2:
        config.enable_new_ir(path.suffix == ".json")
        config.enable_new_executor(path.suffix == ".json")
    if int8:
        config.enable_mkldnn()
        config.enable_mkldnn_int8()
    else:
        if not IS_PADDLE_2:
            config.disable_mkldnn()
        config.switch_ir_optim(False)
    return inference.create_predictor(config)


def run_paddle(engine, feeds):
    for name, array in feeds.items():
        engine.get_input_handle(name).copy_from_cpu(np.ascontiguousarray(array))
    engine.run()
    return {name: engine.get_output_handle(name).copy_to_cpu() for name in engine.get_output_names()}


def decibels(path, feeds, folder, model=None):
    """Each output's SQNR, from Paddle on `path` to bitfold on the same file, or on `model`."""
    expected, actual = run_paddle(predictor(path), feeds), run_bitfold(model or path, feeds, folder)
    assert list(expected) == list(actual)
    shapes = {name: (array.shape, actual[name].shape) for name, array in expected.items()}
    assert all(theirs == ours for theirs, ours in shapes.values()), shapes
    return [sqnr(expected[name], actual[name]) for name in expected]


def assert_same_results(path, feeds, folder, model=None):
    """As `decibels`, element by element, for results that hold NaN, the lowest float or nothing."""
    expected, actual = run_paddle(predictor(path), feeds), run_bitfold(model or path, feeds, folder)
    for name, array in expected.items():
        np.testing.assert_allclose(actual[name], array, 1e-5, 1e-5, err_msg=name)
        assert actual[name].shape == array.shape, name


def save_program(folder, form, feeds, build, free=(0,)):
    """`build` maps the inputs to a list of outputs. The axes in `free` are left free."""
    paddle.enable_static()
    paddle.seed(1)
    with paddle.pir_utils.OldIrGuard() if form == "pdmodel" and not IS_PADDLE_2 else contextlib.nullcontext():
        main, startup = paddle.static.Program(), paddle.static.Program()
        with paddle.static.program_guard(main, startup), paddle.static.scope_guard(paddle.static.Scope()):
            inputs = [
                paddle.static.data(name, [-1 if axis in free else n for axis, n in enumerate(x.shape)], str(x.dtype))
                for name, x in feeds.items()
            ]
            # Paddle Inference wants a parameter file, so there is always one parameter.
            outputs = [*build(*inputs), inputs[0] * paddle.create_parameter([1], "float32")]
            executor = paddle.static.Executor(paddle.CPUPlace())
            executor.run(startup)
            paddle.static.save_inference_model(str(folder / "model"), inputs, outputs, executor, program=main)
    return folder / f"model.{form}"


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def picture(name, height, width, mean=127.5, std=127.5):
    image = Image.open(SHARED / "data" / name).convert("RGB").resize((width, height), Image.Resampling.BILINEAR)
    return ((np.asarray(image) - mean) / std).astype(np.float32).transpose(2, 0, 1)[None]
