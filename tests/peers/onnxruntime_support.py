from collections import Counter

import numpy as np
import onnx
import onnxruntime

onnxruntime.set_default_logger_severity(4)


def session(model, optimize=True, save_as=None):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    if save_as:
        options.optimized_model_filepath = str(save_as)
    return onnxruntime.InferenceSession(str(model), options, providers=["CPUExecutionProvider"])


def runner(loaded):
    """A function from inputs to outputs, both by name."""
    names = [output.name for output in loaded.get_outputs()]
    return lambda feeds: dict(zip(names, loaded.run(None, feeds), strict=True))


def operator_counts(model):
    return Counter(node.op_type for node in onnx.load(model, load_external_data=False).graph.node)


def fused_operator_counts(model):
    """What ONNX Runtime makes of the model."""
    fused = model.with_suffix(".fused.onnx")
    session(model, save_as=fused)
    return operator_counts(fused)


def random_feeds(loaded, free_size=2, seed=0):
    random = np.random.default_rng(seed)
    feeds = {}
    for declared in loaded.get_inputs():
        shape = [dim if isinstance(dim, int) else free_size for dim in declared.shape]
        is_float = declared.type == "tensor(float)"
        feeds[declared.name] = random.standard_normal(shape, np.float32) if is_float else random.integers(0, 3, shape)
    return feeds


def write_model(path, text, weights=None, opset=18):
    """Saves a graph in ONNX's text form. `weights` gives the shapes of random initializers."""
    header = f'<ir_version: 10, opset_import: ["": {opset}, "com.microsoft": 1, "local": 1]>'
    model = onnx.parser.parse_model(header + text)
    random = np.random.default_rng(1)
    for name, shape in (weights or {}).items():
        values = random.standard_normal(shape) / np.sqrt(np.prod(shape[1:]))
        model.graph.initializer.append(onnx.numpy_helper.from_array(values.astype(np.float32), name))
    onnx.save(model, path)
    return path
