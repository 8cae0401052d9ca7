// Finds chains of Reshape, Transpose and Gather that only reorder or pick channels, as in ShuffleNet.
#include <algorithm>

#include "passes/rules.h"

namespace bitfold {
namespace {

constexpr size_t kLongestChain = 6;
constexpr int64_t kMostListedOffsets = 1 << 16;

// One digit of an element's row-major position, and how far each of its values lies into the source tensor.
struct Digit {
  int64_t size = 1;
  int64_t stride = 1;
  std::vector<int64_t> offsets;  // in place of `stride`, after a Gather
};
using Digits = std::vector<Digit>;

void append_digit(Digits& digits, const Digit& digit) {
  const bool continues = !digits.empty() && digits.back().offsets.empty() && digit.offsets.empty() &&
                         digits.back().stride == digit.size * digit.stride;
  if (continues) {
    digits.back() = {digits.back().size * digit.size, digit.stride};
  } else {
    digits.push_back(digit);
  }
}

std::vector<int64_t> offsets_of(const Digits& digits) {
  std::vector<int64_t> offsets{0};
  for (const Digit& digit : digits) {
    std::vector<int64_t> finer;
    for (const int64_t offset : offsets) {
      for (int64_t i = 0; i < digit.size; ++i)
        finer.push_back(offset + (digit.offsets.empty() ? i * digit.stride : digit.offsets[i]));
    }
    offsets = std::move(finer);
  }
  return offsets;
}

// Where each element of a tensor lies in the one that the chain started from. A reshape changes none of it.
class ElementMap {
 public:
  explicit ElementMap(int64_t size) : digits_{{size, 1}} {}

  bool transpose(const Shape& shape, const std::vector<int64_t>& perm) {
    const std::vector<Digits> axes = by_axis(shape);
    if (axes.empty() || perm.size() != shape.size()) return false;
    digits_.clear();
    for (const int64_t axis : perm) append(axes[resolve_axis(axis, shape.size())]);
    return true;
  }

  bool gather(const Shape& shape, size_t axis, const std::vector<int64_t>& indices) {
    std::vector<Digits> axes = by_axis(shape);
    if (axes.empty() || shape[axis] > kMostListedOffsets || indices.empty()) return false;
    const std::vector<int64_t> offsets = offsets_of(axes[axis]);
    Digit picked{std::ssize(indices)};
    for (const int64_t index : indices) {
      if (index < -shape[axis] || index >= shape[axis]) return false;
      picked.offsets.push_back(offsets[index < 0 ? index + shape[axis] : index]);
    }
    if (picked.size == 1) start_ += picked.offsets[0];
    axes[axis] = picked.size == 1 ? Digits{} : Digits{picked};
    digits_.clear();
    for (const Digits& digits : axes) append(digits);
    return true;
  }

  // The source channel of each channel; empty if anything else has moved.
  std::vector<int64_t> channels(const Shape& source, const Shape& result) const {
    const int64_t plane = dim_product(source, 2, source.size());
    const std::vector<Digits> axes = by_axis({result[0], result[1], plane});
    const auto steps_by = [](const Digits& digits, int64_t stride) {
      return digits.empty() || (digits.size() == 1 && digits[0].offsets.empty() && digits[0].stride == stride);
    };
    if (axes.empty() || result[1] > kMostListedOffsets || !steps_by(axes[0], source[1] * plane) ||
        !steps_by(axes[2], 1))
      return {};
    std::vector<int64_t> channels = offsets_of(axes[1]);
    for (int64_t& channel : channels) {
      channel += start_;
      if (channel % plane != 0 || (channel /= plane) >= source[1]) return {};
    }
    return channels;
  }

 private:
  void append(const Digits& digits) {
    for (const Digit& digit : digits) append_digit(digits_, digit);
  }

  // Empty if an axis would end in the middle of a digit.
  std::vector<Digits> by_axis(const Shape& shape) const {
    std::vector<Digits> axes(shape.size());
    Digits rest(digits_.rbegin(), digits_.rend());
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      for (int64_t needed = shape[axis]; needed > 1; needed /= axes[axis].back().size) {
        if (rest.empty()) return {};
        Digit& next = rest.back();
        if (needed % next.size == 0) {
          axes[axis].push_back(std::move(next));
          rest.pop_back();
        } else if (next.size % needed == 0 && next.offsets.empty()) {
          next.size /= needed;
          axes[axis].push_back({needed, next.size * next.stride});
        } else {
          return {};
        }
      }
    }
    return axes;
  }

  Digits digits_;  // most significant first
  int64_t start_ = 0;
};

bool moves_elements(const Node& node) {
  return node.as<op::TransposeT>() != nullptr || node.as<op::GatherT>() != nullptr;
}

bool may_join_chain(const Node* node) { return node != nullptr && (moves_elements(*node) || only_reshapes(*node)); }

// `chain` runs from the last node back to the first.
std::vector<int64_t> moved_channels(const Rewriter& rewriter, std::span<const Node* const> chain, size_t attempt) {
  const auto shape_of = [&](ValueId id) -> const Shape& { return rewriter.shapes.tries(id)[attempt]; };
  const Shape& source = shape_of(chain.back()->inputs[0]);
  const Shape& result = shape_of(chain.front()->outputs[0]);
  if (source.size() < 3 || result.size() != source.size() || element_count(source) == 0 || result[0] != source[0])
    return {};
  if (!std::equal(source.begin() + 2, source.end(), result.begin() + 2)) return {};
  ElementMap map(element_count(source));
  for (auto link = chain.rbegin(); link != chain.rend(); ++link) {
    const Node& node = **link;
    const Shape& shape = shape_of(node.inputs[0]);
    if (const auto* transpose = node.as<op::TransposeT>();
        transpose != nullptr && !map.transpose(shape, transpose->perm))
      return {};
    if (const auto* gather = node.as<op::GatherT>()) {
      const auto indices = rewriter.ints(node.input(1));
      if (!indices || !map.gather(shape, resolve_axis(gather->axis, shape.size()), *indices)) return {};
    }
  }
  return map.channels(source, result);
}

}  // namespace

bool gather_moved_channels(Rewriter& rewriter, Node& node) {
  const KnownShapes& shapes = rewriter.shapes;
  if (!shapes.varied() || !may_join_chain(&node) || !shapes.rank(node.outputs[0])) return false;
  std::vector<const Node*> chain;
  for (const Node* link = &node; may_join_chain(link) && shapes.rank(link->input(0)) && chain.size() < kLongestChain;
       link = rewriter.producer(link->inputs[0])) {
    chain.push_back(link);
  }
  for (; chain.size() > 1; chain.pop_back()) {
    if (std::ranges::none_of(chain, [](const Node* link) { return moves_elements(*link); })) break;
    const ValueId source = chain.back()->inputs[0];
    std::vector<int64_t> channels = moved_channels(rewriter, chain, 0);
    for (size_t attempt = 1; attempt < shapes.tries(source).size(); ++attempt) {
      if (moved_channels(rewriter, chain, attempt) != channels) channels.clear();
    }
    if (channels.empty()) continue;
    const bool in_order = std::ranges::adjacent_find(channels, std::greater_equal()) == channels.end();
    if (in_order && shapes.same(source, node.outputs[0])) return rewriter.bypass(node.outputs[0], source);
    return rewriter.replace(op::GatherT{.axis = 1}, {source, rewriter.add_constant(Tensor::of(channels))},
                            node.outputs);
  }
  return false;
}

}  // namespace bitfold
