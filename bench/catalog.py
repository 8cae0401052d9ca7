"""The benchmark models: where each is, and how its samples are prepared."""

import os
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SHARED = ROOT.parent / "shared"
DEFAULT_CACHE = Path(os.environ.get("BITFOLD_BENCH_CACHE", Path.home() / ".cache/bitfold/bench"))
CALIBRATION_IMAGES = SHARED / "data/imagenet-calibration/images"
IMAGENET_MEAN = (123.675, 116.28, 103.53)
IMAGENET_STD = (58.395, 57.12, 57.375)
