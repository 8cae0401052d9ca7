#include "converter/import/onnx/quantized_weights.h"

#include <algorithm>
#include <cmath>

#include "encoder/idst.h"

namespace bitfold {
namespace {

// A constant scaling, checked against the shape that it applies to.
class ScaleTable {
 public:
  ScaleTable(const Builder& build, const OnnxScaling& scaling, const Shape& shape)
      : scales(build.constant_of(scaling.scale).to_floats()) {
    const Tensor zeros = build.constant_of(scaling.zero_point);
    zero_points = zeros ? zeros.to_floats() : std::vector<float>(scales.size());
    if (zero_points.size() == 1) zero_points.resize(scales.size(), zero_points[0]);
    if (scales.size() == 1) scales.resize(zero_points.size(), scales[0]);
    require(zero_points.size() == scales.size(), "it has {} scales and {} zero points", scales.size(),
            zero_points.size());
    if (scales.size() == 1) return;
    axis = resolve_axis(scaling.axis, shape.size());
    length_ = shape[*axis];
    inner_ = dim_product(shape, *axis + 1, shape.size());
    block = std::clamp<int64_t>(scaling.block, 0, length_);
    const int64_t needed = block > 0 ? element_count(shape) / length_ * ceil_div(length_, block) : length_;
    require(std::ssize(scales) == needed, "it has {} scales, but shape {} needs {}", scales.size(), to_string(shape),
            needed);
  }

  // Which scale the element at a row-major position has.
  size_t index(int64_t element) const {
    if (!axis) return 0;
    const int64_t along = element / inner_ % length_;
    if (block == 0) return static_cast<size_t>(along);
    const int64_t outer = element / inner_ / length_;
    return static_cast<size_t>((outer * ceil_div(length_, block) + along / block) * inner_ + element % inner_);
  }

  template <class Function>
  Tensor apply(const Tensor& tensor, const Function& function) const {
    const Tensor from = tensor.cast(DType::F32);
    Tensor to(DType::F32, tensor.shape());
    for (int64_t element = 0; element < to.size(); ++element) {
      const size_t entry = index(element);
      to.data<float>()[element] = function(from.data<float>()[element], scales[entry], zero_points[entry]);
    }
    return to;
  }

  std::vector<float> scales;
  std::vector<float> zero_points;
  std::optional<size_t> axis;  // none when there is one scale
  int64_t block = 0;

 private:
  int64_t length_ = 1;
  int64_t inner_ = 1;
};

// Fills in the grid's scales. Rows are the stored axis 0, or else axis 1 within each of `groups` runs of axis 0.
void fill_grid_scales(WeightGrid& grid, const ScaleTable& table, bool swapped, int64_t groups, float code_shift) {
  const int64_t group_rows = grid.rows() / groups;
  for (int64_t row = 0; row < grid.rows(); ++row) {
    for (int64_t channel = 0; channel < grid.channels(); channel += grid.block_channels()) {
      const int64_t cell = swapped ? (row / group_rows * grid.channels() + channel) * group_rows + row % group_rows
                                   : row * grid.channels() + channel;
      const size_t entry = table.index(cell * grid.taps());
      grid.scales.push_back(table.scales[entry]);
      grid.offsets.push_back((code_shift - table.zero_points[entry]) * table.scales[entry]);
    }
  }
  if (std::ranges::count(grid.offsets, 0.0F) == std::ssize(grid.offsets)) grid.offsets.clear();
}

ValueId pack_onnx_weights(OnnxLayer& layer, const OnnxFacts::Scaled& weights, bool swapped, int64_t groups) {
  const onnx::ElementType& type = onnx_stored_type(layer, weights.source);
  Tensor codes = layer.build.constant_of(weights.source);
  if (type.bits > 8 || type.dtype == DType::Bool || codes.rank() < 2 || codes.size() == 0) return kNoValue;
  const ScaleTable table(layer.build, weights.scaling, codes.shape());
  const size_t row_axis = swapped ? 1 : 0;
  const bool per_row = !table.axis || (table.block == 0 && table.axis == row_axis);
  if (!per_row && (table.block == 0 || codes.rank() != 2 || table.axis == row_axis)) return kNoValue;

  codes = swapped ? swap_conv_channels(codes, groups) : codes.clone();
  const int shift = type.is_signed ? 0 : 1 << (type.bits - 1);
  for (uint8_t& code : codes.values<uint8_t>()) code = static_cast<uint8_t>(code - shift);
  WeightGrid grid{.shape = codes.shape(), .bits = type.bits, .block = table.block};
  fill_grid_scales(grid, table, swapped, groups, static_cast<float>(shift));
  const ValueId id = layer.build.graph.add_value();
  layer.build.graph.set_packed(id, pack_weights(std::move(grid), codes.values<const int8_t>(), false));
  return id;
}

}  // namespace

const onnx::ElementType& onnx_stored_type(const OnnxLayer& layer, ValueId id) {
  if (const auto found = layer.facts.stored_types.find(id); found != layer.facts.stored_types.end()) {
    return *found->second;
  }
  return *std::ranges::find_if(onnx::kElementTypes, [&](const onnx::ElementType& type) {
    return type.dtype == layer.dtype(id) && type.is_native();
  });
}

Range onnx_code_range(const onnx::ElementType& type) {
  const float count = std::ldexp(1.0F, type.bits);
  return type.is_signed ? Range{-count / 2, count / 2 - 1} : Range{0, count - 1};
}

ValueId onnx_dequantized_weights(OnnxLayer& layer, ValueId codes, const OnnxScaling& scaling) {
  const Constant stored = *layer.build.graph[codes].constant;
  const ScaleTable table(layer.build, scaling, stored.shape());
  const ValueId real = layer.build.constant(stored.then(DType::F32, stored.shape(), [table](const Tensor& tensor) {
    return table.apply(tensor, [](float code, float scale, float zero_point) { return (code - zero_point) * scale; });
  }));
  layer.facts.dequantized[real] = {codes, scaling};
  return real;
}

ValueId onnx_quantized_weights(OnnxLayer& layer, ValueId real, const OnnxScaling& scaling,
                               const onnx::ElementType& type) {
  const Constant stored = *layer.build.graph[real].constant;
  const ScaleTable table(layer.build, scaling, stored.shape());
  const auto to_code = [range = onnx_code_range(type)](float value, float scale, float zero_point) {
    return std::clamp(std::nearbyint(value / scale) + zero_point, range.min, range.max);
  };
  return layer.build.constant(stored.then(type.dtype, stored.shape(), [table, to_code, type](const Tensor& tensor) {
    return table.apply(tensor, to_code).cast(type.dtype);
  }));
}

ValueId onnx_packed_weights(OnnxLayer& layer, ValueId weights, int64_t row_axis, int64_t transposed_groups) {
  const auto found = layer.facts.dequantized.find(weights);
  if (found == layer.facts.dequantized.end()) return kNoValue;
  const auto [entry, added] = layer.facts.packed.try_emplace({weights, row_axis, transposed_groups}, kNoValue);
  if (added)
    entry->second = pack_onnx_weights(layer, found->second, row_axis == 1, std::max<int64_t>(transposed_groups, 1));
  return entry->second;
}

}  // namespace bitfold
