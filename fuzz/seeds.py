"""Writes a folder of seeds for each fuzz target.

usage: seeds.py OUTPUT [FOLDER ...]

Some are made here. The rest are the small models in each FOLDER, such as those that the peers' tests generate, with
what build/bitfold converts them to. Needs numpy and pillow.
"""

import hashlib
import io
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image

ROOT = Path(__file__).resolve().parent.parent
NEXT_FILE = b"\n--next file--\n"
LARGEST = 40_000
Seeds = Iterator[tuple[str, bytes]]

LAYERS = [
    {"name": "conv", "op": "conv", "channels": 5, "kernel": 3, "padding": "same", "stride": 1, "groups": 1},
    {"name": "norm", "op": "batch_norm"},
    {"op": "relu"},
    {"op": "max_pool", "kernel": 2},
    {"op": "flatten"},
    {"name": "head", "op": "dense", "channels": 4},
]
DESCRIPTION = json.dumps({"inputs": [{"name": "x", "shape": ["batch", 3, 6, 6]}], "layers": LAYERS}).encode()
SHAPES = {"conv.weight": (5, 3, 3, 3), "conv.bias": (5,), "head.weight": (4, 45), "head.bias": (4,)}
SHAPES |= {f"norm.{name}": (5,) for name in ("gamma", "beta", "moving_mean", "moving_variance")}
random = np.random.default_rng(0)


def bitfold(*arguments: object) -> bool:
    command = [str(part) for part in (ROOT / "build/bitfold", *arguments, "--threads", 1)]
    return subprocess.run(command, capture_output=True, check=False).returncode == 0


def arrays_and_images() -> Seeds:
    for dtype in ("<f4", ">f8", "<f2", "u1", "<i2", "<i8", "?"):
        array = np.arange(24).reshape(2, 3, 4).astype(dtype)
        for save in (np.save, np.savez, np.savez_compressed):
            for values in (array, array.T):
                save(file := io.BytesIO(), values)
                yield "numpy", file.getvalue()
    picture = Image.fromarray(random.integers(0, 255, (9, 11, 3), np.uint8))
    exif = Image.Exif()
    exif[0x0112] = 6
    formats = {"JPEG": "L RGB CMYK", "PNG": "1 L P RGBA", "BMP": "1 P RGB", "GIF": "P", "PPM": "L RGB"}
    formats["WEBP"] = "RGB RGBA"
    for name, modes in formats.items():
        for mode in modes.split():
            picture.convert(mode).save(file := io.BytesIO(), name, exif=exif, progressive=mode == "RGB")
            yield "image", file.getvalue()


def weight_streams() -> Seeds:
    """Two rows of four weights: the target's five bytes, then the shape, the table of codes and the indices."""
    for bits in range(2, 9):
        table = bytes(code % 256 for code in range(-(1 << bits - 1), 1 << bits - 1))
        shape, indices = bytes([2, 2, 0, 4, 0]), random.bytes(bits)
        yield "idst", bytes([1, 3, 0, 0, bits]) + shape + bytes([len(table) % 256]) + table + indices
        yield "idst", bytes([1, 3, 0, 0, bits | 16]) + shape + bytes([2, 0, 0, 0, 2, 0x50, 2, 1, 255, 0x40])


def one_small_network(scratch: Path) -> Seeds:
    """A description and its checkpoint, quantized every way, with the text files that such a run reads and writes."""
    np.savez(scratch / "w.npz", allow_pickle=False, **{k: random.random(s, np.float32) for k, s in SHAPES.items()})
    np.save(scratch / "x.npy", random.random((8, 3, 6, 6), np.float32))
    (scratch / "net.json").write_bytes(DESCRIPTION)
    yield "checkpoint", DESCRIPTION + NEXT_FILE + (scratch / "w.npz").read_bytes()
    source = [scratch / "net.json", "--checkpoint", scratch / "w.npz", "--calibration", scratch / "x.npy"]
    for index, mode in enumerate(("static", "hybrid", "weight-only")):
        for bits, extension in ((8, "onnx"), (4, "onnx"), (8, "pdmodel"), (3, "bfm"), (4, "bfm"), (8, "bfm")):
            texts = {kind: scratch / f"{kind}.json" for kind in ("report", "recipe", "ranges")}
            saves = ["--report", texts["report"], "--save-recipe", texts["recipe"], "--save-ranges", texts["ranges"]]
            output = ["-o", scratch / f"{index}-{bits}.{extension}", "--mode", mode, "--bits", bits]
            if bitfold("quantize", *source, *output, *saves):
                yield from (("settings", path.read_bytes()) for path in texts.values())
    yield from found_in(scratch)


def winograd_layers(scratch: Path) -> Seeds:
    """A 3x3 layer that is large enough for Winograd's forms, in float and in bytes."""
    for channels, command in ((16, "convert"), (60, "quantize")):
        layer = {"name": "conv", "op": "conv", "channels": 32, "kernel": 3, "padding": "same"}
        description = {"inputs": [{"name": "x", "shape": [1, channels, 31, 32]}], "layers": [layer]}
        (scratch / "wide.json").write_text(json.dumps(description))
        weights = {"conv.weight": random.random((32, channels, 3, 3), np.float32), "conv.bias": np.ones(32, np.float32)}
        np.savez(scratch / "wide.npz", allow_pickle=False, **weights)
        if bitfold(command, scratch / "wide.json", "--checkpoint", scratch / "wide.npz", "-o", scratch / "wide.bfm"):
            yield "bfm", (scratch / "wide.bfm").read_bytes()


def typed_files() -> Seeds:
    yield "description", (ROOT / "examples/lenet.json").read_bytes()
    yield "settings", (ROOT / "examples/batch/manifest.json").read_bytes()
    yield "settings", (ROOT / "examples/batch/recipe.json").read_bytes()
    yield "settings", b"1\n2\n0\n"
    yield "settings", b'file,class\r\n"sample 0",1\r\nsample 1,2\r\nsample 2,0\r\n'


def found_in(folder: Path) -> Seeds:
    for path in sorted(folder.rglob("*")):
        if not path.is_file() or path.stat().st_size > LARGEST:
            continue
        contents, weights = path.read_bytes(), path.with_suffix(".pdiparams")
        if path.suffix in (".onnx", ".bfm", ".mindir"):
            yield path.suffix[1:], contents
        elif path.suffix in (".ckpt", ".safetensors"):
            yield "checkpoint", DESCRIPTION + NEXT_FILE + contents
        elif path.suffix == ".pdmodel" or (path.suffix == ".json" and b'"base_code"' in contents):
            both = contents + NEXT_FILE + (weights.read_bytes() if weights.exists() else b"")
            yield "pir" if path.suffix == ".json" else "paddle", both
        elif path.suffix == ".json" and b'"layers"' in contents and b'"op"' in contents:
            yield "description", contents


def converted(folder: Path, scratch: Path) -> Seeds:
    """Every third ONNX model as .bfm, which reaches most of the runtime's operators."""
    for path in sorted(folder.rglob("*.onnx"))[::3]:
        if path.is_file() and path.stat().st_size < LARGEST and bitfold("convert", path, "-o", scratch / "one.bfm"):
            yield "bfm", (scratch / "one.bfm").read_bytes()


def main() -> None:
    output, *folders = map(Path, sys.argv[1:])
    with tempfile.TemporaryDirectory() as scratch:
        sources = [arrays_and_images(), weight_streams(), typed_files(), one_small_network(Path(scratch))]
        sources.append(winograd_layers(Path(scratch)))
        sources += [seeds for folder in folders for seeds in (found_in(folder), converted(folder, Path(scratch)))]
        for target, contents in (seed for seeds in sources for seed in seeds if len(seed[1]) <= LARGEST):
            (output / target).mkdir(parents=True, exist_ok=True)
            (output / target / hashlib.sha1(contents).hexdigest()).write_bytes(contents)


if __name__ == "__main__":
    main()
