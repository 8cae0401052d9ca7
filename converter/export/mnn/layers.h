// Writes Conv and Pool, which MNN has in two dimensions only.
#pragma once

#include "converter/export/mnn/net.h"

namespace bitfold::mnn {

// MNN's low-memory kernels are wrong for other block sizes.
constexpr int64_t kBlockMultiple = 16;

// Whether MNN's int8 kernels are right for this layer. If not, it runs in float on the same weights.
bool runs_in_int8(const Graph& graph, const Node& node);

// The node is lowered, and has at most a Relu or Clip. If `x` is rounded, so is the result.
TensorId write_conv(NetWriter& net, const Graph& graph, const Node& node, TensorId x);
TensorId write_pool(NetWriter& net, const Graph& graph, const Node& node, TensorId x);

}  // namespace bitfold::mnn
