"""Trains the demo's classifier and writes model.onnx beside this file.

Needs torch, onnx and Debian's dataset-fashion-mnist (Zalando Research, MIT licence).
"""

import gzip
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

DATA = Path("/usr/share/datasets/fashion-mnist")
EPOCHS = 3
BATCH = 128


def read_split(name: str) -> tuple[Tensor, Tensor]:
    pixels = np.frombuffer(gzip.decompress((DATA / f"{name}-images-idx3-ubyte.gz").read_bytes()), np.uint8, offset=16)
    labels = np.frombuffer(gzip.decompress((DATA / f"{name}-labels-idx1-ubyte.gz").read_bytes()), np.uint8, offset=8)
    return torch.tensor(pixels).reshape(-1, 1, 28, 28).float(), torch.tensor(labels).long()


def conv(inputs: int, outputs: int, size: int = 1, stride: int = 1, groups: int = 1) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False), nn.BatchNorm2d(outputs)
    )


class Block(nn.Module):
    """A depthwise and a pointwise convolution, with a residual connection where the shape allows one."""

    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.depthwise = conv(inputs, inputs, 3, stride, groups=inputs)
        self.pointwise = conv(inputs, outputs)
        self.residual = inputs == outputs and stride == 1

    def forward(self, x: Tensor) -> Tensor:
        y = self.pointwise(self.depthwise(x).relu())
        return torch.relu(x + y if self.residual else y)


class Classifier(nn.Module):
    """Takes pixels from 0 to 255, so that the demo needs no preprocessing."""

    def __init__(self) -> None:
        super().__init__()
        self.stem = conv(1, 32, 3, stride=2)
        self.blocks = nn.Sequential(Block(32, 32, 1), Block(32, 96, 2), Block(96, 96, 1), Block(96, 192, 2))
        self.head = nn.Linear(192 * 4 * 4, 10)

    def forward(self, pixels: Tensor) -> Tensor:
        logits: Tensor = self.head(self.blocks(self.stem(pixels * (1 / 255)).relu()).flatten(1))
        return logits


def train(model: nn.Module, images: Tensor, labels: Tensor) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.005, total_steps=EPOCHS * (len(images) // BATCH + 1))
    for _ in range(EPOCHS):
        for batch in torch.randperm(len(images)).split(BATCH):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
            optimizer.step()
            schedule.step()


def main() -> None:
    torch.manual_seed(0)
    model = Classifier().to(memory_format=torch.channels_last)
    train(model, *read_split("train"))
    model.eval().to(memory_format=torch.contiguous_format)
    images, labels = read_split("t10k")
    with torch.no_grad():
        predictions = torch.cat([model(batch).argmax(1) for batch in images.split(BATCH)])
    print(f"top-1 on the test set: {(predictions == labels).float().mean():.2%}")
    torch.onnx.export(
        model,
        (images[:1],),
        Path(__file__).with_name("model.onnx"),
        input_names=["pixels"],
        output_names=["logits"],
        opset_version=17,
        dynamo=False,
        do_constant_folding=False,  # Keeps BatchNorm in the file, for the converter to fold.
    )


if __name__ == "__main__":
    main()
