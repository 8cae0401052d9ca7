// Folds a Pad of zeros into the Conv or Pool that reads it.
#include <algorithm>

#include "passes/rules.h"

namespace bitfold {
namespace {

// Every start, then every end, if the node only adds zeros.
std::optional<Shape> zero_padding_of(const Rewriter& rewriter, const Node& node, size_t rank) {
  const auto* pad = node.as<op::PadT>();
  if (pad == nullptr || pad->fill != op::PadFill::Constant) return std::nullopt;
  if (node.input(2) != kNoValue && rewriter.scalar(node.inputs[2], node.input(0)) != 0.0F) return std::nullopt;
  const auto pads = rewriter.ints(node.input(1));
  const auto is_plain = [](int64_t size) { return size >= 0 && size <= INT32_MAX; };
  if (!pads || !std::ranges::all_of(*pads, is_plain)) return std::nullopt;
  if (node.input(3) == kNoValue) return pads->size() == 2 * rank ? pads : std::nullopt;

  const auto axes = rewriter.ints(node.inputs[3]);
  if (!axes || pads->size() != 2 * axes->size()) return std::nullopt;
  Shape all(2 * rank);
  for (size_t i = 0; i < pads->size(); ++i)
    all[i / axes->size() * rank + resolve_axis((*axes)[i % axes->size()], rank)] = (*pads)[i];
  return all;
}

// Makes a Conv or Pool do the work of the Pad before it.
template <class Window>
bool take_padding(Rewriter& rewriter, Node& node, Window& window, const Shape& kernel) {
  const Node* pad = rewriter.producer(node.inputs[0]);
  if (pad == nullptr || window.pad_mode > op::PadMode::Valid) return false;
  const size_t spatial = kernel.size();
  const size_t rank = spatial + 2;
  const auto added = zero_padding_of(rewriter, *pad, rank);
  if (!added || (*added)[0] + (*added)[1] + (*added)[rank] + (*added)[rank + 1] != 0) return false;

  const Shape own = window.pad_mode == op::PadMode::Explicit ? window.pads : Shape{};
  if (!own.empty() && own.size() != spatial && own.size() != 2 * spatial) return false;
  Shape pads;
  for (size_t i = 0; i < 2 * spatial; ++i) {
    const int64_t before = own.empty() ? 0 : own[i % own.size()];
    if (before < 0 || before > INT32_MAX) return false;
    pads.push_back(before + (*added)[i / spatial * rank + 2 + i % spatial]);
    // Runtimes refuse a pooling window that lies wholly in the padding.
    if (std::is_same_v<Window, op::PoolT> && pads.back() >= kernel[i % spatial]) return false;
  }
  window.pad_mode = op::PadMode::Explicit;
  window.pads = pads;
  auto& ranges = rewriter.graph[pad->inputs[0]].trained_ranges;
  if (ranges.empty()) ranges = rewriter.graph[pad->outputs[0]].trained_ranges;
  rewriter.set_input(node, 0, pad->inputs[0]);
  return true;
}

}  // namespace

bool fold_pad_into_window(Rewriter& rewriter, Node& node) {
  if (auto* pool = node.as<op::PoolT>()) {
    const bool counts_all = pool->count_padding || std::ranges::count(pool->pads, 0) == std::ssize(pool->pads);
    const bool is_mean = pool->kind == op::PoolKind::Average && pool->extent == op::PoolExtent::Window;
    if (is_mean && counts_all && !pool->ceil_mode && take_padding(rewriter, node, *pool, pool->kernel)) {
      pool->count_padding = true;
    }
  }
  auto* conv = node.as<op::ConvT>();
  if (conv == nullptr || conv->form != op::ConvForm::Forward || node.input(kConvWeights) == kNoValue) return false;
  const Value& weights = rewriter.graph[node.inputs[kConvWeights]];
  if (weights.is_constant() && weights.shape->size() > 2) {
    take_padding(rewriter, node, *conv, {weights.shape->begin() + 2, weights.shape->end()});
  }
  return false;
}

}  // namespace bitfold
