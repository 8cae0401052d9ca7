// What a sample of text says about the model's outputs: which positions are padding, and which token comes next.
#pragma once

#include <cstdint>
#include <vector>

#include "graph/graph.h"

namespace bitfold {

class Tokens {
 public:
  // Looks for integer ids [batch, length], and for an input with "mask" in its name that is 0 at padding.
  Tokens(const Graph& graph, const std::vector<Tensor>& inputs);

  // Takes the padding out of a tensor [batch, length, width] or [batch, heads, length, width]; others are unchanged.
  Tensor without_padding(const Tensor& tensor) const;

  // For logits [batch, length, vocabulary], the token that follows each row that `without_padding` keeps, or kNoLabel.
  // Empty for any other tensor.
  std::vector<int64_t> next_tokens(const Tensor& logits) const;

 private:
  int64_t batch_ = 0;
  int64_t length_ = 0;
  std::vector<int64_t> ids_;
  std::vector<int64_t> mask_;  // [batch, past + length]; empty if nothing is padded
  int64_t mask_length_ = 0;

  // `position` is one of the last `length` places.
  bool is_real(int64_t row, int64_t position, int64_t length) const;
};

}  // namespace bitfold
