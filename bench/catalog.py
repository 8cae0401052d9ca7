"""The benchmark models: where each is, and how its samples are prepared."""

import os
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SHARED = Path(os.environ.get("BITFOLD_SHARED", ROOT.parent / "shared"))
CACHE = Path(os.environ.get("BITFOLD_BENCH_CACHE", Path.home() / ".cache/bitfold/bench")).absolute()
CALIBRATION_IMAGES = SHARED / "data/imagenet-calibration/images"
TEXT_IMAGES = SHARED / "data/text-images"
IMAGENET_MEAN = (123.675, 116.28, 103.53)
IMAGENET_STD = (58.395, 57.12, 57.375)
CENTRE = (127.5,) * 3


@dataclass(frozen=True)
class Images:
    """A model's one input, and how an image becomes it."""

    height: int = 224
    width: int = 224
    mean: tuple[float, ...] = IMAGENET_MEAN
    std: tuple[float, ...] = IMAGENET_STD
    bgr: bool = False
    free_input: str = ""  # the input's name, where the file leaves its shape free

    @property
    def shape(self) -> tuple[int, ...]:
        return (1, 3, self.height, self.width)


@dataclass(frozen=True)
class Model:
    name: str
    kind: str  # "cnn", "vit", "encoder", "decoder" or "large": picks the variants that are measured
    path: Path
    images: Images | None = None
    calibration: Path | None = CALIBRATION_IMAGES
    evaluation: Path = SHARED / "data/imagenet-val/images"
    labels: Path | None = SHARED / "data/imagenet-val/labels.txt"
    label_offset: int = 0
    metric: str = "logits"  # what the first output holds: "logits", "probabilities", "embeddings" or "tokens"

    @property
    def timing(self) -> Path:
        """The sample that is timed, for a model that takes no images."""
        return self.path.with_name("timing.npz")


def classifier(name: str, images: Images, label_offset: int = 0, metric: str = "logits") -> Model:
    path = SHARED / "models/imagenet" / name / "model.onnx"
    return Model(name, "cnn", path, images, label_offset=label_offset, metric=metric)


def made(name: str, height: int = 224, width: int = 224) -> Model:
    return Model(name, "cnn", CACHE / name / "model.onnx", Images(height, width))


def ocr(name: str, images: Images) -> Model:
    return Model(name, "cnn", SHARED / "models/paddle" / name, images, TEXT_IMAGES, TEXT_IMAGES, None)


def encoder(name: str, metric: str) -> Model:
    folder = CACHE / name
    labels = folder / "labels.txt" if metric == "logits" else None
    return Model(
        name, "encoder", folder / "model.onnx", None, folder / "calibration", folder / "eval", labels, 0, metric
    )


def decoder(name: str) -> Model:
    folder = CACHE / name
    data = (folder / "calibration.npz", folder / "eval.npz")
    return Model(name, "decoder", folder / "model.onnx", None, *data, labels=None, metric="tokens")


def generated(name: str) -> Model:
    return Model(name, "large", CACHE / name / "model.onnx", calibration=None, labels=None)


FIVE = [
    classifier("mobilenet-v1", Images(mean=CENTRE, std=CENTRE)),
    classifier("mobilenet-v2", Images(mean=CENTRE, std=CENTRE), label_offset=1),
    classifier("shufflenet-v2", Images(), metric="probabilities"),
    classifier("squeezenet", Images()),
    classifier("tiny-darknet", Images(mean=(0,) * 3, std=(255,) * 3)),
]
VIT_INPUT = Images(mean=CENTRE, std=CENTRE, free_input="pixel_values")
GROUPS = {
    "five": FIVE,
    "nine": FIVE + [made(name) for name in ("mobilenet-v3-large", "efficientnet-b0", "resnet-18", "resnet-50")],
    "ocr": [
        ocr("ocr-det-v4", Images(960, 960, bgr=True, free_input="x")),
        ocr("ocr-rec-v4", Images(48, 320, CENTRE, CENTRE, bgr=True, free_input="x")),
    ],
    "text": [encoder("minilm", "embeddings"), decoder("gpt2")],
    # The kernels are never profiled on "unseen", nor the quantizer tuned on "held-out".
    "unseen": [made("regnet-y-400mf", 199, 173), made("rexnet-100", 161, 257), made("odd-channels", 301, 227)],
    "held-out": [made(f"timm-{name}") for name in ("resnet-18", "resnet-34", "mobilenet-v3", "efficientnet-b0")],
    "outliers": [made("timm-resnet-50")],
    "more-transformers": [
        encoder("distilbert-sst2", "logits"),
        Model("vit-b16", "vit", CACHE / "vit-b16/model.onnx", VIT_INPUT),
        decoder("smollm2-135m"),
    ],
    "matvec": [generated("matvec-4096")],
    "large": [generated("generated-4gb")],
}
MODELS = {model.name: model for group in GROUPS.values() for model in group}


def select_models(names: list[str]) -> list[Model]:
    """From names of models and of groups."""
    return list(dict.fromkeys(model for name in names for model in GROUPS.get(name) or [MODELS[name]]))
