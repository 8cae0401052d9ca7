"""Makes the benchmark models, and their data, that are not in the shared folder.

    python bench/models.py [NAME ...]

Each model becomes $BITFOLD_BENCH_CACHE/NAME/model.onnx. Text models also get calibration and eval data, and
timing.npz, the one sample that is timed. What exists already is kept. Needs bench/requirements/torch.txt.
"""

import argparse
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import timm
import torch
import torchvision
from catalog import CACHE, CALIBRATION_IMAGES, IMAGENET_MEAN, IMAGENET_STD, SHARED
from optimum.exporters.onnx import main_export
from PIL import Image
from transformers import AutoConfig, AutoTokenizer

TOKENS = 128
WINDOWS = 64


def export_classifier(model: torch.nn.Module, height: int, width: int, folder: Path) -> None:
    sample = (torch.zeros(1, 3, height, width),)
    names = {"input_names": ["input"], "output_names": ["logits"]}
    torch.onnx.export(model.eval(), sample, folder / "model.onnx", opset_version=17, dynamo=False, **names)


def random_classifier(build: Callable[[], torch.nn.Module], height: int, width: int, folder: Path) -> None:
    """Random weights, with BatchNorm statistics measured so that activations neither vanish nor explode."""
    torch.manual_seed(0)
    model = build().train()
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1.0
            torch.nn.init.uniform_(layer.weight, 0.5, 1.5)
            torch.nn.init.normal_(layer.bias, std=0.2)
    photos = [Image.open(path).convert("RGB") for path in sorted(CALIBRATION_IMAGES.iterdir())[::16]]
    pixels = np.stack([np.asarray(photo.resize((width, height))) for photo in photos])
    with torch.no_grad():
        model(torch.tensor((pixels - IMAGENET_MEAN) / IMAGENET_STD).float().permute(0, 3, 1, 2))
    export_classifier(model, height, width, folder)


def pretrained_classifier(name: str, folder: Path) -> None:
    export_classifier(timm.create_model(name, pretrained=True), 224, 224, folder)


def vision_transformer(name: str, folder: Path) -> None:
    main_export(name, folder, task="image-classification", do_validation=False)


def sentence_model(name: str, task: str, folder: Path) -> None:
    """One .npz per SST-2 sentence, unpadded, with the test sentences' labels in labels.txt."""
    main_export(name, folder, task=task, library_name="transformers", do_validation=False)
    tokenizer = AutoTokenizer.from_pretrained(name)
    for split, source in (("calibration", "dev.tsv"), ("eval", "test.tsv")):
        rows = [line.split("\t") for line in (SHARED / "data/sst-2" / source).read_text().splitlines()]
        (folder / split).mkdir()
        for index, (sentence, _) in enumerate(rows):
            np.savez(folder / split / f"{index:04}.npz", **tokenizer(sentence, return_tensors="np"))
    (folder / "labels.txt").write_text("".join(f"{index:04}.npz {row[1]}\n" for index, row in enumerate(rows)))
    text = " ".join(row[0] for row in rows[:TOKENS])
    np.savez(folder / "timing.npz", **tokenizer(text, truncation=True, max_length=TOKENS, return_tensors="np"))


def decoder_inputs(config: Any, tokens: np.ndarray, past: int) -> dict[str, Any]:
    """The inputs of a decoder for rows of `tokens` that follow `past` earlier tokens."""
    rows, length = tokens.shape
    heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
    shape = (rows, heads, past, config.hidden_size // config.num_attention_heads)
    random = np.random.default_rng(0)
    inputs = {
        "input_ids": tokens,
        "attention_mask": np.ones((rows, past + length), np.int64),
        "position_ids": np.tile(np.arange(past, past + length), (rows, 1)),
    }
    for layer in range(config.num_hidden_layers):
        for part in ("key", "value"):
            inputs[f"past_key_values.{layer}.{part}"] = random.standard_normal(shape, np.float32)
    return inputs


def language_model(name: str, folder: Path) -> None:
    """Windows spread evenly over WikiText-2, with an empty past. The timed sample is one token after 31 others."""
    main_export(name, folder, task="text-generation-with-past", do_validation=False)
    tokenizer, config = AutoTokenizer.from_pretrained(name), AutoConfig.from_pretrained(name)
    for split, source in (("calibration", "valid.txt"), ("eval", "test.txt")):
        tokens = np.array(tokenizer((SHARED / "data/wikitext-2" / source).read_text(), verbose=False)["input_ids"])
        starts = np.linspace(0, len(tokens) - TOKENS, WINDOWS).astype(int)
        windows = np.stack([tokens[start : start + TOKENS] for start in starts])
        np.savez(folder / f"{split}.npz", **decoder_inputs(config, windows, past=0))
    np.savez(folder / "timing.npz", **decoder_inputs(config, windows[:1, :1], past=31))


def odd_network() -> torch.nn.Module:
    """Prime channel counts, so that no layer fills a whole number of vectors."""
    block = torchvision.ops.Conv2dNormActivation
    layers, channels = [block(3, 13, 5, stride=2)], 13
    for wider in (29, 53, 101, 211):
        layers += [block(channels, wider, 3, stride=2), block(wider, wider, 5, groups=wider), block(wider, wider, 1)]
        channels = wider
    return torch.nn.Sequential(*layers, torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten(), torch.nn.Linear(211, 37))


def large_network(layers: int, width: int, folder: Path) -> None:
    """A chain of MatMul with Relu between, with its weights in an external file."""
    random, helper, real = np.random.default_rng(0), onnx.helper, onnx.TensorProto.FLOAT
    nodes, weights = [], []
    with (folder / "weights.bin").open("wb") as file:
        for layer in range(layers):
            weight = onnx.TensorProto(name=f"w{layer}", data_type=real, dims=[width, width], data_location="EXTERNAL")
            for key, value in (("location", "weights.bin"), ("offset", file.tell()), ("length", 4 * width * width)):
                weight.external_data.add(key=key, value=str(value))
            (random.standard_normal((width, width), np.float32) * (2 / width) ** 0.5).tofile(file)
            weights.append(weight)
            nodes.append(helper.make_node("MatMul", [f"x{layer}", weight.name], [f"y{layer}"], f"matmul{layer}"))
            nodes.append(helper.make_node("Relu", [f"y{layer}"], [f"x{layer + 1}"]))
    first, last = (helper.make_tensor_value_info(name, real, [1, width]) for name in ("x0", f"y{layers - 1}"))
    graph = helper.make_graph(nodes[:-1], "chain", [first], [last], weights)
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    np.savez(folder / "timing.npz", x0=random.standard_normal((1, width), np.float32))


MAKERS: dict[str, Callable[[Path], None]] = {
    "mobilenet-v3-large": partial(random_classifier, torchvision.models.mobilenet_v3_large, 224, 224),
    "efficientnet-b0": partial(random_classifier, torchvision.models.efficientnet_b0, 224, 224),
    "resnet-18": partial(random_classifier, torchvision.models.resnet18, 224, 224),
    "resnet-50": partial(random_classifier, torchvision.models.resnet50, 224, 224),
    "minilm": partial(sentence_model, "sentence-transformers/all-MiniLM-L6-v2", "feature-extraction"),
    "gpt2": partial(language_model, "openai-community/gpt2"),
    "distilbert-sst2": partial(
        sentence_model, "distilbert/distilbert-base-uncased-finetuned-sst-2-english", "text-classification"
    ),
    "vit-b16": partial(vision_transformer, "google/vit-base-patch16-224"),
    "smollm2-135m": partial(language_model, "HuggingFaceTB/SmolLM2-135M-Instruct"),
    "timm-resnet-18": partial(pretrained_classifier, "resnet18.a1_in1k"),
    "timm-resnet-50": partial(pretrained_classifier, "resnet50.a1_in1k"),
    "timm-resnet-34": partial(pretrained_classifier, "resnet34.a1_in1k"),
    "timm-mobilenet-v3": partial(pretrained_classifier, "mobilenetv3_large_100.ra_in1k"),
    "timm-efficientnet-b0": partial(pretrained_classifier, "efficientnet_b0.ra_in1k"),
    "regnet-y-400mf": partial(random_classifier, torchvision.models.regnet_y_400mf, 199, 173),
    "rexnet-100": partial(random_classifier, partial(timm.create_model, "rexnet_100"), 161, 257),
    "odd-channels": partial(random_classifier, odd_network, 301, 227),
    "matvec-4096": partial(large_network, 1, 4096),
    "generated-4gb": partial(large_network, 64, 4096),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(MAKERS))
    arguments = parser.parse_args()
    for name in arguments.names or MAKERS:
        if (CACHE / name).exists():
            continue
        unfinished = CACHE / f"{name}.partial"
        shutil.rmtree(unfinished, ignore_errors=True)
        unfinished.mkdir(parents=True)
        MAKERS[name](unfinished)
        print(unfinished.rename(CACHE / name), flush=True)


if __name__ == "__main__":
    main()
