"""Measures what default int8 does to OCR and detection: characters, text boxes and objects, beside ONNX Runtime's int8.

usage: tasks.py [characters] [pages] [scans] [objects]     (in an environment with bench/requirements/onnx.txt)

Calibration and test data never overlap. Every figure is against the float model, or the rendered text.
"""

import collections
import functools
import json
import logging
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np
import tasks_data as data
from catalog import ROOT, SHARED
from environments import NO_USAGE_REPORTS
from PIL import Image
from scipy import ndimage

os.environ.update(NO_USAGE_REPORTS)
FOLDER = tempfile.TemporaryDirectory(prefix="bitfold-tasks-")
WORK = Path(FOLDER.name)
PAGE_SIZES = [(480, 640, 6), (960, 960, 3), (1248, 1760, 2)]  # width, height, pages
SCANS = ["ch_en_num", "en", "japan", "latin", "text_det"]
Box = tuple[float, float, float, float]


def bitfold(*arguments: object) -> str:
    command = [ROOT / "build/bitfold", *arguments, "--threads", "1", "--quiet"]
    return subprocess.run([str(part) for part in command], check=True, stdout=subprocess.PIPE, text=True).stdout


def saved(samples: Iterable[np.ndarray]) -> Path:
    folder = Path(tempfile.mkdtemp(dir=WORK))
    for index, sample in enumerate(samples):
        np.save(folder / f"{index:05}.npy", sample)
    return folder


class Subject:
    """A float model, with its int8 forms made on first use."""

    def __init__(self, path: Path, calibration: Iterable[np.ndarray]) -> None:
        self.path, self.calibration = path, saved(calibration)

    @functools.cached_property
    def int8(self) -> Path:
        output = WORK / f"{self.path.name}.bfm"
        bitfold("quantize", self.path, "-o", output, "--calibration", self.calibration)
        return output

    def run(self, samples: Path, int8: bool = False) -> Iterable[np.ndarray]:
        with tempfile.TemporaryDirectory(dir=WORK) as folder:
            bitfold("run", self.int8 if int8 else self.path, "--data", samples, "-o", f"{folder}/out")
            for path in sorted(Path(folder, "out").iterdir()):
                yield next(iter(np.load(path).values()))

    def run_on_onnxruntime(self, samples: Path) -> Iterable[np.ndarray]:
        """Its own int8: QDQ, per channel, with min-max ranges, and kernels that do not saturate."""
        import onnxruntime
        from onnxruntime import quantization
        from onnxruntime.quantization.registry import QDQRegistry, QLinearOpsRegistry

        bitfold("convert", self.path, "-o", WORK / "float.onnx")
        feeds = ({"x": np.load(path)} for path in sorted(self.calibration.iterdir()))
        quantization.quantize_static(
            WORK / "float.onnx",
            WORK / "peer.onnx",
            type("Reader", (), {"get_next": lambda _: next(feeds, None)})(),
            op_types_to_quantize=sorted({*QDQRegistry, *QLinearOpsRegistry} - {"Softmax"}),
            per_channel=True,
            activation_type=quantization.QuantType.QUInt8,
        )
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        options.add_session_config_entry("session.x64quantprecision", "1")
        session = onnxruntime.InferenceSession(WORK / "peer.onnx", options, ["CPUExecutionProvider"])
        return (session.run(None, {"x": np.load(path)})[0] for path in sorted(samples.iterdir()))

    def speed(self, samples: Path) -> str:
        sample = min(samples.iterdir())
        times = [
            json.loads(bitfold("bench", model, "--data", sample, "--json"))["median_ms"]
            for model in (self.path, self.int8)
        ]
        return f"{times[0]:.1f} ms in fp32, {times[1]:.1f} in int8"


@functools.cache
def recognizer() -> Subject:
    lines = (data.line_input(image) for _, image in data.rendered_lines("valid", 64))
    return Subject(SHARED / "models/paddle/ocr-rec-v4", lines)


@functools.cache
def detector() -> Subject:
    return Subject(
        SHARED / "models/paddle/ocr-det-v4", map(data.page_input, data.rendered_pages("valid", 16, 480, 480))
    )


def decoded(probabilities: np.ndarray) -> list[int]:
    """CTC: repeats merge, and class 0 is a blank."""
    classes = probabilities.argmax(-1).ravel()
    return [int(c) for c in classes[np.diff(classes, prepend=0) != 0] if c != 0]


def edit_distance(a: Sequence[object], b: Sequence[object]) -> int:
    row = list(range(len(b) + 1))
    for i, first in enumerate(a, 1):
        diagonal, row[0] = row[0], i
        for j, second in enumerate(b, 1):
            diagonal, row[j] = row[j], min(row[j] + 1, row[j - 1] + 1, diagonal + (first != second))
    return row[-1]


def error_rate(expected: Sequence[Sequence[object]], actual: Iterable[Sequence[object]]) -> float:
    return sum(edit_distance(a, b) for a, b in zip(expected, actual, strict=True)) / sum(map(len, expected))


def characters() -> None:
    texts, images = zip(*data.rendered_lines("test", 500), strict=True)
    samples = saved(map(data.line_input, images))
    readings = [[decoded(y) for y in recognizer().run(samples, int8)] for int8 in (False, True)]
    # The model comes without its alphabet. A class means the character that the float model most often reads it for.
    votes: dict[int, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    for text, classes in zip(texts, readings[0], strict=True):
        for character, c in zip(text, classes, strict=True) if len(text) == len(classes) else ():
            votes[c][character] += 1
    alphabet = {c: counts.most_common(1)[0][0] for c, counts in votes.items()}
    rates = [error_rate(texts, ([alphabet.get(c) for c in line] for line in lines)) for lines in readings]
    print(f"ocr-rec-v4, {len(texts)} rendered lines: error rate {rates[0]:.2%} in fp32, {rates[1]:.2%} in int8")
    print(f"  {recognizer().speed(samples)}")


def text_boxes(probabilities: np.ndarray) -> list[Box]:
    """Regions above 0.3 whose mean is above 0.6, grown back to the text's size, as PaddleOCR finds them."""
    page = probabilities.squeeze()
    regions, boxes = ndimage.label(page > 0.3)[0], []
    for index, (rows, columns) in enumerate(ndimage.find_objects(regions), 1):
        height, width = regions[rows, columns].shape
        if min(height, width) >= 3 and page[rows, columns][regions[rows, columns] == index].mean() > 0.6:
            margin = 1.5 * width * height / (2 * (width + height))
            boxes.append((columns.start - margin, rows.start - margin, columns.stop + margin, rows.stop + margin))
    return boxes


def overlap(a: Box, b: Box) -> float:
    shared = max(0, min(a[2], b[2]) - max(a[0], b[0])) * max(0, min(a[3], b[3]) - max(a[1], b[1]))
    return shared / ((a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - shared)


def matched(expected: list[Box], actual: list[Box]) -> int:
    """Pairs with an IoU of at least 0.5, each box in one at most."""
    free = list(actual)
    for box in expected:
        best = max(free, key=functools.partial(overlap, box), default=None)
        if best is not None and overlap(box, best) >= 0.5:
            free.remove(best)
    return len(actual) - len(free)


def page_scores(expected: list[np.ndarray], actual: list[np.ndarray]) -> str:
    masks = [np.concatenate([y.ravel() > 0.3 for y in side]) for side in (expected, actual)]
    boxes = [[text_boxes(y) for y in side] for side in (expected, actual)]
    pairs, counts = sum(map(matched, *boxes)), [sum(map(len, side)) for side in boxes]
    iou = np.sum(masks[0] & masks[1]) / np.sum(masks[0] | masks[1])
    return f"mask IoU {iou:.3f}, box F1 {2 * pairs / sum(counts):.3f} ({pairs} of {counts[0]} kept)"


def pages() -> None:
    for width, height, count in PAGE_SIZES:
        samples = saved(map(data.page_input, data.rendered_pages("test", count, width, height)))
        scores = page_scores(*(list(detector().run(samples, int8)) for int8 in (False, True)))
        print(f"ocr-det-v4, {count} rendered pages of {width}x{height}: {scores}; {detector().speed(samples)}")


def scans() -> None:
    images = [Image.open(SHARED / "data/text-images" / f"{name}.jpg") for name in SCANS]
    for image in images:
        image.thumbnail((960, 960))
    samples = saved(map(data.page_input, images))
    maps = list(detector().run(samples))
    crops: list[Image.Image] = [
        Image.open(SHARED / "data/text-images" / f"{name}.jpg") for name in ("en_rec", "text_rec", "text_cls")
    ]
    for image, page in zip(images, maps, strict=True):
        fitted = image.resize((page.shape[-1], page.shape[-2]))
        crops += [fitted.crop(box) for box in text_boxes(page) if box[2] - box[0] > box[3] - box[1]]
    lines = saved(map(data.line_input, crops))
    texts = [decoded(y) for y in recognizer().run(lines)]
    print(f"data/text-images, {len(images)} pages and {sum(map(len, texts))} characters:")
    runs: dict[str, Callable[[Subject, Path], Iterable[np.ndarray]]] = {
        "bitfold": functools.partial(Subject.run, int8=True),
        "ONNX Runtime": Subject.run_on_onnxruntime,
    }
    for name, run in runs.items():
        scores = page_scores(maps, list(run(detector(), samples)))
        print(
            f"  {name}: {scores}, {error_rate(texts, map(decoded, run(recognizer(), lines))):.2%} of characters change"
        )


def object_boxes(output: np.ndarray) -> list[Box]:
    """FastestDet's decoding and thresholds. Each class's boxes are moved to a region of their own."""
    cells = output.squeeze()
    scores = np.maximum(cells[0], 0) ** 0.6 * np.maximum(cells[5:].max(0), 0) ** 0.4
    boxes: list[Box] = []
    for row, column in sorted(np.argwhere(scores > 0.65), key=lambda cell: -scores[tuple(cell)]):
        cell = cells[:, row, column]
        x, y = (np.tanh(cell[1:3]) + np.array([column, row])) / len(scores) + 4 * cell[5:].argmax()
        width, height = 1 / (1 + np.exp(-cell[3:5]))
        box = (x - width / 2, y - height / 2, x + width / 2, y + height / 2)
        if all(overlap(box, kept) < 0.45 for kept in boxes):
            boxes.append(box)
    return boxes


def objects() -> None:
    calibration = sorted((SHARED / "data/imagenet-calibration/images").iterdir())[::4]
    subject = Subject(SHARED / "models/onnx/fastestdet", map(data.photo_input, calibration))
    photos = sorted(SHARED.glob("data/objects/*.jpg")) + sorted((SHARED / "data/imagenet-val/images").iterdir())[::4]
    samples = saved(map(data.photo_input, photos))
    expected, actual = ([object_boxes(y) for y in subject.run(samples, int8)] for int8 in (False, True))
    kept, total = sum(map(matched, expected, actual)), sum(map(len, expected))
    print(f"fastestdet, {len(photos)} photographs: {kept} of {total} boxes kept ({kept / total:.1%}),", end=" ")
    print(f"{sum(map(len, actual)) - kept} new; {subject.speed(samples)}")


def main() -> None:
    checks = {check.__name__: check for check in (characters, pages, scans, objects)}
    if not set(sys.argv[1:]) <= set(checks):
        sys.exit(__doc__)
    logging.disable(logging.WARNING)  # ONNX Runtime's quantizer is talkative
    for name in sys.argv[1:] or checks:
        checks[name]()


if __name__ == "__main__":
    with FOLDER:
        main()
