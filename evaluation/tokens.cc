#include "evaluation/tokens.h"

#include <algorithm>

#include "evaluation/labels.h"
#include "evaluation/text.h"

namespace bitfold {

Tokens::Tokens(const Graph& graph, const std::vector<Tensor>& inputs) {
  const Tensor* mask = nullptr;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const std::string name = lower_case(graph[graph.inputs[i]].name);
    const auto mentions = [&](std::string_view word) { return name.find(word) != std::string::npos; };
    const Tensor& input = inputs[i];
    if (input.rank() != 2 || input.size() == 0) continue;
    if (mentions("mask")) {
      // Other values would make it a mask that is added to scores, where zero marks the real tokens.
      if (std::ranges::all_of(input.to_floats(), [](float value) { return value == 0 || value == 1; })) mask = &input;
    } else if (input.dtype() != DType::F32 && ids_.empty() && !mentions("pos") && !mentions("type") &&
               !mentions("segment")) {
      ids_ = input.to_ints();
      batch_ = input.shape()[0];
      length_ = input.shape()[1];
    }
  }
  if (mask == nullptr || mask->shape()[0] != batch_ || mask->shape()[1] < length_) return;
  mask_ = mask->to_ints();
  mask_length_ = mask->shape()[1];
  const auto padding = std::ranges::count(mask_, 0);
  if (padding == 0 || padding == mask->size()) mask_.clear();
}

bool Tokens::is_real(int64_t row, int64_t position, int64_t length) const {
  return mask_.empty() || mask_[static_cast<size_t>((row + 1) * mask_length_ - length + position)] != 0;
}

Tensor Tokens::without_padding(const Tensor& tensor) const {
  const Shape& shape = tensor.shape();
  if (mask_.empty() || tensor.size() == 0 || (shape.size() != 3 && shape.size() != 4)) return tensor;
  const int64_t length = shape[shape.size() - 2];
  if (shape[0] != batch_ || (length != length_ && length != mask_length_)) return tensor;
  const int64_t rows = tensor.size() / shape.back();
  const Tensor matrix = tensor.reshaped({rows, shape.back()});
  const Tensor kept(tensor.dtype(), matrix.shape());
  int64_t count = 0;
  for (int64_t row = 0; row < rows; ++row) {
    if (!is_real(row / (rows / batch_), row % length, length)) continue;
    std::ranges::copy(matrix.rows(row, 1).bytes(), kept.rows(count++, 1).bytes().begin());
  }
  Shape result(shape.size() - 2, 1);
  result.insert(result.end(), {count, shape.back()});
  return kept.rows(0, count).reshaped(result);
}

std::vector<int64_t> Tokens::next_tokens(const Tensor& logits) const {
  const Shape& shape = logits.shape();
  if (ids_.empty() || shape.size() != 3 || shape[0] != batch_ || shape[1] != length_) return {};
  if (std::ranges::any_of(ids_, [&](int64_t id) { return id < 0 || id >= shape[2]; })) return {};
  std::vector<int64_t> next;
  for (int64_t row = 0; row < batch_; ++row) {
    for (int64_t at = 0; at < length_; ++at) {
      if (!is_real(row, at, length_)) continue;
      const bool followed = at + 1 < length_ && is_real(row, at + 1, length_);
      next.push_back(followed ? ids_[static_cast<size_t>(row * length_ + at + 1)] : kNoLabel);
    }
  }
  return next;
}

}  // namespace bitfold
