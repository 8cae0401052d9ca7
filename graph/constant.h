#pragma once

#include <functional>
#include <utility>

#include "graph/error.h"
#include "graph/tensor.h"

namespace bitfold {

// A constant tensor that need not be in memory. A lazy one is read or computed on every `load` and freed when the
// caller lets go of it, which is how a model larger than memory is worked on one layer at a time.
class Constant {
 public:
  explicit Constant(const Tensor& tensor) : Constant(tensor.dtype(), tensor.shape(), [tensor] { return tensor; }) {}
  Constant(DType dtype, Shape shape, std::function<Tensor()> load)
      : dtype_(dtype), shape_(std::move(shape)), size_(element_count(shape_)), load_(std::move(load)) {}

  // A parameter that the model declares, and whose values have yet to come from a checkpoint.
  static Constant missing(DType dtype, Shape shape) { return {dtype, std::move(shape), nullptr}; }

  DType dtype() const { return dtype_; }
  const Shape& shape() const { return shape_; }
  int64_t size() const { return size_; }
  bool is_missing() const { return !load_; }

  Tensor load() const {
    require(!is_missing(), "the model's weights are missing; supply them with --checkpoint");
    return load_();
  }

  // A lazy constant of the given type and shape, computed from this one.
  Constant then(DType dtype, Shape shape, std::function<Tensor(const Tensor&)> transform) const {
    if (is_missing()) return missing(dtype, std::move(shape));
    return {dtype, std::move(shape), [load = load_, transform = std::move(transform)] { return transform(load()); }};
  }

 private:
  DType dtype_;
  Shape shape_;
  int64_t size_;
  std::function<Tensor()> load_;
};

}  // namespace bitfold
