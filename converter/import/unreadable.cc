#include "converter/import/unreadable.h"

#include <algorithm>
#include <array>
#include <bitset>

namespace bitfold {
namespace {

struct KnownSignature {
  size_t offset;
  std::string_view bytes;
  std::string_view message;
};

constexpr std::string_view kPickleAdvice =
    "this is a Python pickle, such as a PyTorch checkpoint, and bitfold runs no code from a file; export the model "
    "with torch.onnx.export, or save its weights as safetensors and pass them with --checkpoint";
constexpr std::string_view kWebPageAdvice = "this is a web page; download the model itself, by the page's raw link";
constexpr std::string_view kArchiveAdvice = "this is an archive; unpack it and name the model inside";

constexpr std::array<KnownSignature, 4> kPlaceholders = {{
    {0, "version https://git-lfs", "this is a Git LFS pointer, not the file itself; fetch that with `git lfs pull`"},
    {0, "/annex/objects/", "this is a git-annex pointer, not the file itself; fetch that with `git annex get`"},
    {0, "<!DOCTYPE html", kWebPageAdvice},
    {0, "<!doctype html", kWebPageAdvice},
}};

constexpr std::array<KnownSignature, 13> kOtherFormats = {{
    {0, "\x80\x02", kPickleAdvice},
    {0, "\x80\x03", kPickleAdvice},
    {0, "\x80\x04", kPickleAdvice},
    {0, "\x80\x05", kPickleAdvice},
    {0, "PK\x03\x04", kArchiveAdvice},
    {0, "\x1f\x8b", kArchiveAdvice},
    {257, "ustar", kArchiveAdvice},
    {0, "<html", kWebPageAdvice},
    {4, "TFL3", "this is a TensorFlow Lite model; convert it to ONNX first, for example with tf2onnx"},
    {0, "\x89HDF", "this is an HDF5 file, such as a Keras model; export the model to ONNX first"},
    {4, "ORTM", "this is ONNX Runtime's own .ort format; use the .onnx file that it was made from"},
    {0, "GGUF", "this is a GGUF file; export the original model to ONNX"},
    {0, "\x93NUMPY", "this is a NumPy array, not a model; pass samples with --data or --calibration"},
}};

void refuse_any_of(std::span<const KnownSignature> signatures, std::string_view text) {
  for (const KnownSignature& signature : signatures) {
    if (text.size() > signature.offset && text.substr(signature.offset).starts_with(signature.bytes)) {
      fail("{}", signature.message);
    }
  }
}

// Every format opens with names and small numbers. 256 random bytes take about 162 different values.
bool looks_random(std::string_view text) {
  std::bitset<256> seen;
  for (const char byte : text.substr(0, seen.size())) seen.set(static_cast<unsigned char>(byte));
  return seen.count() > 135;
}

}  // namespace

void refuse_placeholder(const MappedFile& contents) { refuse_any_of(kPlaceholders, contents.text()); }

void refuse_unrecognized(const ModelFile& file) {
  const std::string_view text = file.contents.text();
  require(!text.empty(), "the file is empty; its download or copy may have been cut off");
  if (text.starts_with("PK") && text.substr(0, 1024).find("data.pkl") != text.npos) fail("{}", kPickleAdvice);
  refuse_any_of(kOtherFormats, text);
  require(extension_of(file.path) != ".mnn", "bitfold writes MNN models but does not read them; use the source model");
  require(!looks_random(text),
          "the file looks encrypted or compressed; decrypt or unpack it with the tool that made it");
  fail(
      "the file is cut off, or in no format that bitfold reads: ONNX, Paddle inference models, MindIR, JSON "
      "descriptions and .bfm");
}

}  // namespace bitfold
