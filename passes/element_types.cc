#include "passes/element_types.h"

namespace bitfold {
namespace {

void propagate_dtypes(Graph& graph, const std::vector<Node>& nodes) {
  for (const Node& node : nodes) {
    for (const Block& block : node.blocks) propagate_dtypes(graph, block.nodes);
    for (size_t i = 0; i < node.outputs.size(); ++i) {
      if (node.outputs[i] != kNoValue) graph[node.outputs[i]].dtype = output_dtype(graph, node, i);
    }
  }
}

}  // namespace

DType output_dtype(const Graph& graph, const Node& node, size_t output) {
  const auto dtype_of = [&](ValueId id) { return id == kNoValue ? DType::F32 : graph[id].dtype; };
  switch (node.op.type) {
    case op::Op::Cast: return node.as<op::CastT>()->to;
    case op::Op::ShapeOf:
    case op::Op::ArgExtreme:
    case op::Op::NonZero:
    case op::Op::Nms: return DType::I64;
    case op::Op::TopK: return output == 0 ? dtype_of(node.input(0)) : DType::I64;
    case op::Op::MulticlassNms: return output == 0 ? DType::F32 : DType::I32;
    case op::Op::Where: return dtype_of(node.input(1));
    case op::Op::Unary:
      return node.as<op::UnaryT>()->kind == op::UnaryKind::IsNan ? DType::Bool : dtype_of(node.input(0));
    case op::Op::Binary: {
      const op::BinaryKind kind = node.as<op::BinaryT>()->kind;
      const bool compares = kind >= op::BinaryKind::Equal && kind <= op::BinaryKind::LessOrEqual;
      return compares ? DType::Bool : dtype_of(node.input(0));
    }
    case op::Op::If: {
      const bool present = !node.blocks.empty() && output < node.blocks[0].outputs.size();
      return dtype_of(present ? node.blocks[0].outputs[output] : kNoValue);
    }
    default: return dtype_of(node.input(0));
  }
}

void propagate_dtypes(Graph& graph) { propagate_dtypes(graph, graph.nodes); }

}  // namespace bitfold
