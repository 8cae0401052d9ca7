#include "converter/import/type_hints.h"

#include <algorithm>

#include "graph/limits.h"
#include "passes/element_types.h"

namespace bitfold {
namespace {

// Ranks and lengths are negative when unknown.
class HintReader {
 public:
  static constexpr int64_t kUnknown = -1;

  HintReader(const Graph& graph, const Node& node) : graph_(graph), node_(node) {}

  int64_t rank(size_t output) const {
    using enum op::Op;
    switch (node_.op.type) {
      case Binary:
      case Where: return broadcast_rank();
      case MatMul: return rank_of(0) >= 2 && rank_of(1) >= 2 ? broadcast_rank() : kUnknown;
      case Conv: return node_.as<op::ConvT>()->form == op::ConvForm::Dense ? rank_of(0) : rank_of(kConvWeights);
      case Reduce: return node_.as<op::ReduceT>()->keep_dims ? rank_of(0) : without_axes();
      case ArgExtreme: return node_.as<op::ArgExtremeT>()->keep_dims ? rank_of(0) : rank_of(0) - 1;
      case Reshape: return length_of(1);
      case Squeeze: return without_axes();
      case Unsqueeze: return std::min(rank_of(0), length_of(1)) < 0 ? kUnknown : rank_of(0) + length_of(1);
      case Expand: return std::min(rank_of(0), length_of(1)) < 0 ? kUnknown : std::max(rank_of(0), length_of(1));
      case Gather: return std::min(rank_of(0), rank_of(1)) < 0 ? kUnknown : rank_of(0) + rank_of(1) - 1;
      case Transpose: return std::max(rank_of(0), perm_rank());
      case Concat: return std::max(rank_of(0), rank_of(1));
      case ShapeOf:
      case Range: return 1;
      case Flatten:
      case NonZero:
      case Nms: return 2;
      case Recurrent: return output == 0 ? 3 : 2;
      case MulticlassNms: return output == 2 ? 1 : 2;
      case GatherNd:
      case If: return kUnknown;
      default: return rank_of(0);
    }
  }

  int64_t vector_length() const {
    using enum op::Op;
    switch (node_.op.type) {
      case ShapeOf: return rank_of(0);
      case Unsqueeze: return 1;
      case Cast:
      case Identity: return length_of(0);
      case Gather: return rank_of(0) == 1 ? length_of(1) : kUnknown;
      case Concat: return total_length();
      default: return kUnknown;
    }
  }

 private:
  int64_t rank_of(size_t index) const {
    const ValueId id = node_.input(index);
    return id != kNoValue && graph_[id].shape ? std::ssize(*graph_[id].shape) : kUnknown;
  }
  int64_t length_of(size_t index) const {
    const int64_t length = rank_of(index) == 1 ? graph_[node_.input(index)].shape->front() : kUnknown;
    return length <= int64_t{limits::kRank} ? length : kUnknown;
  }
  int64_t perm_rank() const {
    const auto& perm = node_.as<op::TransposeT>()->perm;
    return perm.empty() ? kUnknown : std::ssize(perm);
  }
  int64_t without_axes() const { return length_of(1) > 0 ? rank_of(0) - length_of(1) : kUnknown; }

  int64_t broadcast_rank() const {
    int64_t rank = 0;
    for (size_t index = 0; index < node_.inputs.size(); ++index) {
      if (rank_of(index) < 0) return kUnknown;
      rank = std::max(rank, rank_of(index));
    }
    return rank;
  }

  int64_t total_length() const {
    int64_t length = 0;
    for (size_t index = 0; index < node_.inputs.size(); ++index) {
      if (length_of(index) < 0) return kUnknown;
      length += length_of(index);
    }
    return length;
  }

  const Graph& graph_;
  const Node& node_;
};

}  // namespace

void hint_output_types(Graph& graph, const Node& node) {
  const HintReader hints(graph, node);
  for (size_t index = 0; index < node.outputs.size(); ++index) {
    if (node.outputs[index] == kNoValue) continue;
    Value& value = graph[node.outputs[index]];
    value.dtype = output_dtype(graph, node, index);
    const int64_t rank = hints.rank(index);
    if (value.shape || rank < 0 || rank > int64_t{limits::kRank}) continue;
    value.shape = Shape(static_cast<size_t>(rank), rank == 1 ? std::max(hints.vector_length(), kFreeDim) : kFreeDim);
  }
}

}  // namespace bitfold
