from concurrent.futures import ThreadPoolExecutor

import bitfold
import numpy as np
import pytest

FORMS = {
    "list": list,
    "generator": lambda images: (image for image in images),
    "with batch axis": lambda images: (image[None] for image in images),
    "by name": lambda images: {"pixels": images},
    "dictionaries": lambda images: ({"pixels": image} for image in images),
    "tuples": lambda images: [(image,) for image in images],
    "float16": lambda images: images.astype(np.float16),
    "uint8": lambda images: images.astype(np.uint8),
    "big-endian": lambda images: images.astype(">f8"),
    "Fortran order": np.asfortranarray,
}


@pytest.fixture(scope="module")
def quantized(model, images, tmp_path_factory):
    folder = tmp_path_factory.mktemp("quantized")
    np.save(folder / "images.npy", images[:24])
    bitfold.quantize(model, folder / "model.bfm", calibration=folder / "images.npy")
    return folder / "model.bfm"


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_data_gives_the_same_model(form, model, images, quantized, tmp_path):
    bitfold.quantize(model, tmp_path / "model.bfm", calibration=FORMS[form](images[:24]))
    assert (tmp_path / "model.bfm").read_bytes() == quantized.read_bytes()


def test_a_model_runs_from_several_threads(quantized, images, labels):
    runnable = bitfold.Model(quantized)
    assert (runnable.inputs, runnable.outputs) == (["pixels"], ["logits"])
    with ThreadPoolExecutor(3) as pool:
        predicted = [outputs["logits"].argmax() for outputs in pool.map(runnable.run, images)]
    assert np.mean(predicted == labels) > 0.85


def test_converting_keeps_the_result(model, images, tmp_path):
    bitfold.convert(model, [tmp_path / "float.bfm", tmp_path / "float.onnx"])
    for name in ("float.bfm", "float.onnx"):
        assert bitfold.compare(model, tmp_path / name, images[:4], min_sqnr=80).passed


def test_labels_reach_the_gate(model, quantized, images, labels):
    assert bitfold.compare(model, quantized, iter(images), labels=labels, max_top1_drop=2).passed
    with pytest.raises(bitfold.InputError, match="label"):
        bitfold.compare(model, quantized, images, labels=labels[:5], max_top1_drop=2)


def test_a_missed_gate_raises_and_writes_only_the_report(model, images, tmp_path):
    options = {"calibration": images[:24], "min_sqnr": 120, "report": tmp_path / "report.json"}
    with pytest.raises(bitfold.GateMissed) as missed:
        bitfold.quantize(model, tmp_path / "model.bfm", **options)
    assert not missed.value.result.passed
    assert [path.name for path in tmp_path.iterdir()] == ["report.json"]
    assert not bitfold.quantize(model, tmp_path / "model.bfm", check=False, **options).passed


def test_a_callable_metric_sees_both_models_and_gates(model, quantized, images):
    def largest_change(reference, candidate):
        assert len(reference) == len(candidate) == 10
        return max(np.abs(a["logits"] - b["logits"]).max() for a, b in zip(reference, candidate, strict=True))

    assert bitfold.compare(model, quantized, images[:10], metric=largest_change, max_metric=1).passed
    assert not bitfold.compare(
        model, quantized, images[:10], metric=largest_change, max_metric=1e-6, check=False
    ).passed
    with pytest.raises(ZeroDivisionError):
        bitfold.compare(model, quantized, images[:10], metric=lambda a, b: 1 / 0, max_metric=1)


def test_a_built_in_metric_is_asked_for_by_name(model, quantized, images):
    with pytest.raises(bitfold.InputError, match="mask-iou"):
        bitfold.compare(model, quantized, images[:10], metric="no-such-metric")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bitz": 4}, "bitz"),
        ({"calibration": []}, "no samples"),
        ({"calibration": iter([])}, "no samples"),
        ({"calibration": ["cat.jpg"]}, "real numbers"),
        ({"calibration": np.zeros((4, 3, 5, 5))}, "pixels"),
        ({"calibration": np.full((4, 1, 28, 28), np.nan)}, "NaN"),
        ({"calibration": {"a": np.zeros(3), "b": np.zeros(4)}}, "first axis"),
    ],
)
def test_bad_input_is_named(options, message, model, tmp_path):
    with pytest.raises(bitfold.InputError, match=message):
        bitfold.quantize(model, tmp_path / "model.bfm", **options)
