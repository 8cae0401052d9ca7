#include "converter/export/onnx/weights.h"

#include <cmath>

#include "converter/export/unpacked.h"
#include "converter/import/builder.h"
#include "encoder/idst.h"

namespace bitfold {
namespace {

using Packed = std::shared_ptr<const PackedWeights>;

Constant lazy_codes(const Packed& weights, Shape shape, WeightOrder order) {
  if (order == WeightOrder::Swapped) std::swap(shape[0], shape[1]);
  return {DType::I8, shape, [weights, shape, order] {
            const Tensor codes = unpacked_codes(*weights);
            return (order == WeightOrder::Swapped ? swap_conv_channels(codes, 1) : codes).reshaped(shape);
          }};
}

// Each block's zero point, if all are among the `bits`-wide codes; otherwise nothing.
std::optional<std::vector<int8_t>> zero_points_of(const WeightGrid& grid, int bits) {
  std::vector<int8_t> zero_points(grid.scales.size());
  const auto limit = static_cast<float>(1 << (bits - 1));
  for (size_t index = 0; index < grid.offsets.size(); ++index) {
    const float exact = grid.offsets[index] == 0 ? 0 : -grid.offsets[index] / grid.scales[index];
    const float whole = std::nearbyint(exact);
    if (!(std::abs(exact - whole) < 1e-4F && whole >= -limit && whole < limit)) return std::nullopt;
    zero_points[index] = static_cast<int8_t>(whole);
  }
  return zero_points;
}

// A [rows, blocks] table's entry for each of a row's weights.
std::string spread_over_blocks(OnnxTranslator& to, ValueId weights, const std::string& table) {
  const PackedWeights& grid = *to.graph[weights].packed;
  if (grid.blocks() == 1) return table;
  const std::string blocks = to.derived(weights, "blocks", [&] {
    Tensor indices(DType::I32, {grid.row_size()});
    for (int64_t index = 0; index < indices.size(); ++index) {
      indices.data<int32_t>()[index] = static_cast<int32_t>(index / grid.taps() / grid.block_channels());
    }
    return Constant(indices);
  });
  return to.writer.add("Gather", {table, blocks}, {{"axis", int64_t{-1}}});
}

std::string block_table(OnnxTranslator& to, ValueId weights, std::string_view role, const std::vector<float>& values) {
  const PackedWeights& grid = *to.graph[weights].packed;
  return to.derived(weights, role, [&] { return Constant(Tensor::of({grid.rows(), grid.blocks()}, values)); });
}

std::string swap_first_axes(OnnxWriter& writer, const std::string& x, size_t rank) {
  OnnxWriter::Ints perm = {1, 0};
  while (perm.size() < rank) perm.push_back(std::ssize(perm));
  return writer.add("Transpose", {x}, {{"perm", perm}});
}

std::string codes_in_shape(OnnxTranslator& to, ValueId weights, const Shape& shape, WeightOrder order, int bits) {
  const Packed& packed = to.graph[weights].packed;
  if (order == WeightOrder::Swapped && to.is_table(weights)) {
    return swap_first_axes(to.writer, codes_in_shape(to, weights, shape, WeightOrder::Ours, bits), shape.size());
  }
  const std::string role = fmt::format("int{}{}", bits, order == WeightOrder::Swapped ? "_swapped" : "");
  return to.derived(
      weights, role, [&] { return lazy_codes(packed, shape, order); }, bits);
}

// A matrix with `stride` columns: each row's codes plus `shift`, and then zeros.
Tensor widened_rows(const Tensor& codes, int64_t stride, int shift) {
  const int64_t columns = codes.size() / codes.shape()[0];
  Tensor wide = Tensor::zeros(DType::I8, {codes.shape()[0], stride});
  for (int64_t row = 0; row < codes.shape()[0]; ++row) {
    const int8_t* first = codes.data<int8_t>() + row * columns;
    std::transform(first, first + columns, wide.data<uint8_t>() + row * stride,
                   [shift](int8_t code) { return static_cast<uint8_t>(code + shift); });
  }
  return wide;
}

std::string codes_in_whole_blocks(OnnxTranslator& to, ValueId weights, int bits) {
  const Packed& packed = to.graph[weights].packed;
  const Shape shape{packed->rows(), packed->blocks() * packed->block_channels() * packed->taps()};
  const Constant codes(DType::I8, shape, [=] { return widened_rows(unpacked_codes(*packed), shape[1], 0); });
  return to.derived(
      weights, "whole_blocks", [&] { return codes; }, bits);
}

// MatMulNBits takes blocks of 16 to 256, in powers of two. A longer block is several of those with the same scale.
int64_t n_bits_block(const WeightGrid& grid) {
  for (int64_t block = 256; block >= 16; block /= 2) {
    const bool wastes_little =
        round_up(grid.channels(), block) - grid.channels() <= grid.channels() / 16 || block == 16;
    if (grid.blocks() == 1 ? wastes_little : grid.block % block == 0) return block;
  }
  return 0;
}

int n_bits_width(const WeightGrid& grid) { return grid.bits <= 2 ? 2 : grid.bits <= 4 ? 4 : 8; }

// Signed codes as MatMulNBits has them: unsigned, and in rows of `stride`.
Tensor n_bits_bytes(const Tensor& codes, int64_t stride, int bits) {
  const Tensor bytes = pack_narrow_integers(widened_rows(codes, stride, 1 << (bits - 1)), bits);
  return Tensor::copy_of(DType::U8, {bytes.size()}, bytes.bytes());
}

// A [rows, blocks] table with an entry for each `block` channels.
template <class T>
Tensor per_n_bits_block(const WeightGrid& grid, const std::vector<T>& values, int64_t block) {
  Tensor table(kDTypeOf<T>, {grid.rows(), ceil_div(grid.channels(), block)});
  T* next = table.data<T>();
  for (int64_t row = 0; row < grid.rows(); ++row) {
    for (int64_t channel = 0; channel < grid.channels(); channel += block) {
      *next++ = values[static_cast<size_t>(row * grid.blocks() + channel / grid.block_channels())];
    }
  }
  return table;
}

}  // namespace

bool is_plain_grid(const WeightGrid& grid) { return grid.blocks() == 1 && grid.symmetric(); }

std::string onnx_weight_codes(OnnxTranslator& to, ValueId weights, WeightOrder order) {
  return codes_in_shape(to, weights, to.graph[weights].packed->shape, order, 8);
}

std::string onnx_real_weights(OnnxTranslator& to, ValueId weights, WeightOrder order, bool for_integer_kernel) {
  OnnxWriter& writer = to.writer;
  const PackedWeights& grid = *to.graph[weights].packed;
  const int bits = grid.bits <= 4 && !for_integer_kernel && !to.is_table(weights) ? 4 : 8;
  const std::optional<std::vector<int8_t>> zero_points = zero_points_of(grid, bits);
  const bool blocked = grid.blocks() > 1;
  // Blocks and offsets apply to a matrix, since a block has all its channels' taps.
  const bool as_matrix = blocked || !zero_points;
  const bool swap_later = order == WeightOrder::Swapped && as_matrix;
  if (swap_later) order = WeightOrder::Ours;

  // OpenVINO takes no short last block.
  const bool padded = !to.dialect.onnxruntime && grid.channels() % grid.block_channels() != 0;
  const Shape table = blocked ? Shape{grid.rows(), grid.blocks()} : Shape{grid.rows()};
  OnnxWriter::Names inputs = {
      padded ? codes_in_whole_blocks(to, weights, bits)
             : codes_in_shape(to, weights, as_matrix ? Shape{grid.rows(), grid.row_size()} : grid.shape, order, bits),
      to.derived(weights, "scales", [&] { return Constant(Tensor::of(table, grid.scales)); })};
  if (zero_points && !(blocked && grid.symmetric())) {
    inputs.push_back(writer.constant(Constant(Tensor::of(table, *zero_points)), "zero_points", bits));
  }
  OnnxWriter::Attributes attributes = {{"axis", int64_t{blocked || order == WeightOrder::Swapped}}};
  if (blocked) {
    writer.need_opset_21();
    attributes.push_back({"block_size", grid.block_channels() * grid.taps()});
  }
  std::string real = writer.add("DequantizeLinear", inputs, attributes);
  if (padded) real = writer.add("Slice", {real, writer.ints({0}), writer.ints({grid.row_size()}), writer.ints({1})});
  if (!zero_points) {
    real =
        writer.add("Add", {real, spread_over_blocks(to, weights, block_table(to, weights, "offsets", grid.offsets))});
  }
  if (as_matrix && grid.shape.size() > 2) real = writer.add("Reshape", {real, writer.ints(grid.shape)});
  return swap_later ? swap_first_axes(writer, real, grid.shape.size()) : real;
}

std::string onnx_table_rows(OnnxTranslator& to, ValueId table, const std::string& indices) {
  OnnxWriter& writer = to.writer;
  const PackedWeights& grid = *to.graph[table].packed;
  const auto rows = [&](const std::string& all) {
    return indices.empty() ? all : writer.add("Gather", {all, indices});
  };
  const auto entries = [&](std::string_view role, const std::vector<float>& values) {
    return spread_over_blocks(to, table, rows(block_table(to, table, role, values)));
  };
  const std::string codes = rows(onnx_weight_codes(to, table, WeightOrder::Ours));
  const std::string floats = writer.cast(codes, DType::F32);
  const std::string scaled = writer.add("Mul", {floats, entries("row_scales", grid.scales)});
  return grid.symmetric() ? scaled : writer.add("Add", {scaled, entries("offsets", grid.offsets)});
}

bool fits_matmul_n_bits(const WeightGrid& grid) {
  return n_bits_block(grid) > 0 && zero_points_of(grid, n_bits_width(grid)).has_value();
}

std::string onnx_matmul_n_bits(OnnxTranslator& to, const std::string& x, ValueId weights, bool round_input) {
  const Packed& packed = to.graph[weights].packed;
  const int64_t block = n_bits_block(*packed);
  const int64_t blocks = ceil_div(packed->channels(), block);
  const int bits = n_bits_width(*packed);
  const auto codes = [&] {
    const Shape shape{packed->rows(), blocks, block * bits / 8};
    return Constant(DType::U8, shape,
                    [=] { return n_bits_bytes(unpacked_codes(*packed), blocks * block, bits).reshaped(shape); });
  };
  const auto scales = [&] { return Constant(per_n_bits_block(*packed, packed->scales, block)); };
  const auto zero_points = [&] {
    const Tensor table = per_n_bits_block(*packed, *zero_points_of(*packed, bits), block);
    const int64_t stride = round_up(blocks, 8 / bits);
    return Constant(n_bits_bytes(table, stride, bits).reshaped({packed->rows(), stride * bits / 8}));
  };
  constexpr int64_t kFloatLevel = 1;
  constexpr int64_t kInt8Level = 4;
  return to.writer.add("com.microsoft.MatMulNBits",
                       {x, to.derived(weights, "n_bits", codes), to.derived(weights, "n_bits_scales", scales),
                        packed->symmetric() ? "" : to.derived(weights, "n_bits_zero_points", zero_points)},
                       {{"K", packed->channels()},
                        {"N", packed->rows()},
                        {"bits", int64_t{bits}},
                        {"block_size", block},
                        {"accuracy_level", round_input ? kInt8Level : kFloatLevel}});
}

}  // namespace bitfold
