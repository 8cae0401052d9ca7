// Changing a tensor's form: its layout, or between real values and codes.
#pragma once

#include <cstdint>
#include <vector>

#include "graph/quantization.h"

namespace bitfold {

// Whether both layouts put the elements of this shape in the same order.
bool layouts_coincide(const Shape& shape);

// Rewrites a tensor of the given logical shape from the other layout into `layout`.
void change_layout(const void* from, void* to, const Shape& shape, size_t element_size, Layout layout);

// to[column][row] = from[row][column], on one thread. Strides are in elements. Reads nothing outside the matrix.
void transpose_matrix(const void* from, int64_t from_stride, void* to, int64_t to_stride, int64_t rows, int64_t columns,
                      size_t element_size);

void quantize_span(const float* real, int64_t count, float scale, float zero_point, uint8_t* codes);

// A quantization laid over the memory of a tensor.
class CodeGrid {
 public:
  CodeGrid(const Quantization& quantization, const Shape& shape, Layout layout);

  void quantize(const float* real, uint8_t* codes) const;
  void dequantize(const uint8_t* codes, float* real) const;

 private:
  template <class Kernel>
  void for_each_run(const Kernel& kernel) const;

  int64_t size_ = 0;
  int64_t channels_ = 1;
  int64_t run_ = 0;         // elements that one kernel call covers
  bool innermost_ = false;  // channels change with each element, and not with each run
  std::vector<float> scales_;
  std::vector<float> inverse_scales_;
  std::vector<float> zero_points_;
};

}  // namespace bitfold
