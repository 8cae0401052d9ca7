"""Writes what every peer starts from: the model as ONNX with a fixed image size, and its tensors' names.

usage: source.py MODEL ONNX_FILE FOLDER
"""

import json
import sys
from pathlib import Path

import onnx
from catalog import MODELS
from onnxruntime.tools.onnx_model_utils import make_input_shape_fixed


def main() -> None:
    images, original, folder = MODELS[sys.argv[1]].images, Path(sys.argv[2]), Path(sys.argv[3])
    proto = onnx.load(original, load_external_data=False)
    (folder / "source.onnx").unlink(missing_ok=True)
    if images and images.free_input:
        make_input_shape_fixed(proto.graph, images.free_input, list(images.shape))
        onnx.save(proto, folder / "source.onnx")
    else:
        (folder / "source.onnx").symlink_to(original)
    names = {"inputs": [x.name for x in proto.graph.input], "outputs": [x.name for x in proto.graph.output]}
    (folder / "names.json").write_text(json.dumps(names))


if __name__ == "__main__":
    main()
