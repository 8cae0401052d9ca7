"""From the name of a text encoder on Hugging Face to a quantized model and its report.

usage: quantize_encoder.py NAME TEXT_FILE FOLDER

TEXT_FILE has one sample a line, like the text that the model will meet. Needs huggingface-hub and tokenizers<1, and
optimum-onnx for a model that is not published as ONNX.
"""

import sys
from pathlib import Path

import bitfold
import numpy as np
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError
from tokenizers import Tokenizer

name, text_file, folder = sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3])

try:
    source = Path(hf_hub_download(name, "onnx/model.onnx"))
except EntryNotFoundError:
    from optimum.exporters.onnx import main_export

    main_export(name, folder / "float", library_name="transformers")
    source = folder / "float/model.onnx"

tokenizer = Tokenizer.from_pretrained(name)
tokenizer.no_padding()
tokenizer.enable_truncation(128)
inputs = bitfold.Model(source).inputs
samples = []
for tokens in tokenizer.encode_batch([line for line in text_file.read_text().splitlines() if line.strip()]):
    arrays = {"input_ids": tokens.ids, "attention_mask": tokens.attention_mask, "token_type_ids": tokens.type_ids}
    samples.append({key: np.array([arrays[key]]) for key in inputs})

result = bitfold.quantize(
    source,
    folder / "model.bfm",
    calibration=samples[::2],
    eval=samples[1::2],
    min_cosine=0.99,
    report=folder / "report.html",
)
print(result)
