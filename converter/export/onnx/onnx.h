#pragma once

#include <climits>

#include "converter/export/export.h"

namespace bitfold {

Exporter onnx_exporter();

// Weights go to the side file `out`.data if the model would otherwise have more than `inline_limit` bytes.
void write_onnx(const Graph& graph, const std::filesystem::path& out, const Target& target, OutputFiles& files,
                uint64_t inline_limit = INT_MAX - (1 << 20));

}  // namespace bitfold
