"""ONNX Runtime, with its own quantizers and NNCF's. Tools are imported where they are used, to keep loading light."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from catalog import Model
from samples import Sample, Samples

VERSION = onnxruntime.__version__
# The histogram calibrator keeps every tensor of every sample that it is given at once.
PERCENTILE_STRIDE = 8


class Reader:
    def __init__(self, samples: Samples) -> None:
        self.samples = samples
        self.set_range(0, len(samples))

    def __len__(self) -> int:
        return len(self.samples)

    def set_range(self, start_index: int, end_index: int) -> None:
        self.remaining = (self.samples[index] for index in range(start_index, end_index))

    def get_next(self) -> Sample | None:
        return next(self.remaining, None)


def folded(source: Path, folder: Path) -> Path:
    from onnxruntime.quantization import quant_pre_process

    quant_pre_process(source, folder / "folded.onnx", skip_symbolic_shape=True)
    return folder / "folded.onnx"


def quantize_static(model: Model, percentile: bool, source: Path, output: Path) -> None:
    from onnxruntime import quantization
    from onnxruntime.quantization.registry import QDQRegistry, QLinearOpsRegistry

    quantization.quantize_static(
        folded(source, output.parent),
        output,
        Reader(Samples(model, model.calibration)),
        op_types_to_quantize=sorted({*QDQRegistry, *QLinearOpsRegistry} - {"Softmax"}),
        per_channel=True,
        activation_type=quantization.QuantType.QUInt8,
        calibrate_method=quantization.CalibrationMethod["Percentile" if percentile else "MinMax"],
        extra_options={"CalibStridedMinMax": PERCENTILE_STRIDE} if percentile else {},
    )


def quantize_with_nncf(model: Model, source: Path, output: Path) -> None:
    import nncf
    import onnx

    samples = Samples(model, model.calibration)
    proto = onnx.load(folded(source, output.parent))
    onnx.save(nncf.quantize(proto, nncf.Dataset(samples), preset=nncf.QuantizationPreset.MIXED), output)


def quantize_dynamic(fuse: bool, source: Path, output: Path) -> None:
    import onnx
    from onnxruntime import quantization

    source = folded(source, output.parent) if not fuse else fused(source, output.parent)
    options = {"DefaultTensorType": onnx.TensorProto.FLOAT}
    operators = ["MatMul", "Attention", "Gather", "EmbedLayerNormalization"]
    quantization.quantize_dynamic(source, output, operators, per_channel=True, extra_options=options)


def fused(source: Path, folder: Path) -> Path:
    from onnxruntime.transformers.optimizer import optimize_model

    optimize_model(str(source), "bert", opt_level=0).save_model_to_file(str(folder / "folded.onnx"))
    return folder / "folded.onnx"


def quantize_to_four_bits(model: Model, variant: str, source: Path, output: Path) -> None:
    import onnx
    from onnxruntime.quantization import matmul_nbits_quantizer as nbits
    from onnxruntime.quantization.onnx_model import ONNXModel

    # MatMulNBits replaces only MatMul with a constant weight: a tied head must be folded, and Gemm rewritten.
    float_head = variant.endswith("float-head")
    editor = ONNXModel(onnx.load(source if model.kind == "large" or float_head else folded(source, output.parent)))
    if model.kind != "large":
        editor.replace_gemm_with_matmul()
    block = 128 if variant.endswith("block128") else 32
    config: Any
    if "hqq" in variant:
        config = nbits.HQQWeightOnlyQuantConfig(block)
    else:
        level = 4 if variant.startswith("hybrid") else None  # 4 quantizes the activations to int8 on the fly
        operators = ("MatMul",) if float_head else ("MatMul", "Gather")
        config = nbits.DefaultWeightOnlyQuantConfig(block, False, level, op_types_to_quantize=operators)
    quantizer = nbits.MatMulNBitsQuantizer(editor.model, block_size=block, algo_config=config)
    quantizer.process()
    quantizer.model.save_model_to_file(str(output))


def prepare(model: Model, variant: str, source: Path, folder: Path) -> None:
    output = folder / "model.onnx"
    if variant == "fp32":
        output.symlink_to(source)
    elif variant == "int8-nncf":
        quantize_with_nncf(model, source, output)
    elif variant.startswith("int8"):
        quantize_static(model, variant == "int8-percentile", source, output)
    elif variant.startswith("hybrid8"):
        quantize_dynamic(variant == "hybrid8-fused", source, output)
    else:
        quantize_to_four_bits(model, variant, source, output)
    (folder / "folded.onnx").unlink(missing_ok=True)


def load(model: Model, variant: str, folder: Path, threads: int, exact: bool) -> Callable[[Sample], np.ndarray]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    if exact:  # Without VNNI its fastest int8 kernels saturate, which is no fault of its quantizers.
        options.add_session_config_entry("session.x64quantprecision", "1")
    session = onnxruntime.InferenceSession((folder / "model.onnx").resolve(), options, ["CPUExecutionProvider"])
    return lambda sample: session.run(None, sample)[0]
