#include "encoder/idst.h"

#include <malloc.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <limits>
#include <optional>
#include <stdexcept>

#include "encoder/bit_packing.h"
#include "graph/error.h"

namespace bitfold {
namespace {

constexpr size_t kLargeLayer = size_t{1} << 22;
constexpr int kNarrowestStep = 2;
constexpr int kWidestStep = 8;
constexpr int64_t kSparseCountBytes = 5;  // the number of entries, then the width of a step

// What the sparse form adds: each entry is a step from the previous position, and a code.
struct SparseEntries {
  int64_t count = 0;
  int step_bits = 0;

  int longest_step() const { return (1 << step_bits) - 1; }
};

// Where each part of a stream starts.
struct StreamParts {
  int64_t steps = 0;
  int64_t table = 0;
  int64_t indices = 0;
  int64_t end = 0;
};

int half_range(const WeightGrid& grid) { return 1 << (grid.bits - 1); }

std::array<int64_t, 2> header_dims(const WeightGrid& grid) {
  // Blocks of unequal length have no such shape, so then whole rows stand in for them.
  if (grid.channels() % grid.block_channels() != 0) return {grid.rows(), grid.row_size()};
  return {grid.rows() * grid.blocks(), grid.block_channels() * grid.taps()};
}

std::vector<uint8_t> shape_header(const WeightGrid& grid) {
  std::vector<uint8_t> header{2};
  const int width = has_wide_header(grid) ? 4 : 2;
  for (const int64_t dim : header_dims(grid)) {
    for (int byte = 0; byte < width; ++byte) header.push_back(static_cast<uint8_t>(dim >> (8 * byte)));
  }
  return header;
}

// Its size, with 256 written as 0, then every code in ascending order.
std::vector<uint8_t> code_table(const WeightGrid& grid) {
  std::vector<uint8_t> table{static_cast<uint8_t>(1 << grid.bits)};
  for (int code = -half_range(grid); code < half_range(grid); ++code) table.push_back(static_cast<uint8_t>(code));
  return table;
}

int64_t shape_header_size(const WeightGrid& grid) { return has_wide_header(grid) ? 9 : 5; }

StreamParts parts_of(const WeightGrid& grid, const std::optional<SparseEntries>& sparse) {
  StreamParts parts;
  parts.steps = shape_header_size(grid) + (sparse ? kSparseCountBytes : 0);
  parts.table = parts.steps + (sparse ? packed_bytes(sparse->count, sparse->step_bits) : 0);
  parts.indices = parts.table + 1 + (1 << grid.bits);
  parts.end = parts.indices + packed_bytes(sparse ? sparse->count : element_count(grid.shape), grid.bits);
  return parts;
}

std::optional<SparseEntries> entries_of(const PackedWeights& weights) {
  if (!weights.sparse) return std::nullopt;
  const uint8_t* counts = weights.stream.data<uint8_t>() + shape_header_size(weights);
  uint32_t count = 0;
  std::memcpy(&count, counts, sizeof(count));
  return SparseEntries{count, counts[sizeof(count)]};
}

// Calls visit(block, first, last) with the positions of each block's weights, counted from `first_row`.
template <class Visit>
void for_each_block(const WeightGrid& grid, int64_t first_row, int64_t rows, const Visit& visit) {
  const int64_t row_size = grid.row_size();
  const int64_t block_size = grid.block_channels() * grid.taps();
  auto block = static_cast<size_t>(first_row * grid.blocks());
  for (int64_t row_end = row_size; row_end <= rows * row_size; row_end += row_size) {
    for (int64_t first = row_end - row_size; first < row_end; first += block_size) {
      visit(block++, first, std::min(first + block_size, row_end));
    }
  }
}

// The code nearest to a weight of zero, which the sparse form leaves out.
int8_t zero_code(const WeightGrid& grid, size_t block) {
  if (grid.symmetric()) return 0;
  const auto half = static_cast<float>(half_range(grid));
  const float scale = grid.scales[block];
  const float steps = scale > 1e-6F ? std::round((half * scale - grid.offsets[block]) / scale) : 0;
  return static_cast<int8_t>((steps > 0 ? std::min(steps, 2 * half - 1) : 0) - half);
}

// Counts only until the answer is no, which for most layers spares the slower survey of gaps.
bool sparse_may_pay(const WeightGrid& grid, std::span<const int8_t> codes) {
  const int64_t most_entries = std::ssize(codes) * grid.bits / (grid.bits + kNarrowestStep);
  int64_t entries = 0;
  for_each_block(grid, 0, grid.rows(), [&](size_t block, int64_t first, int64_t last) {
    if (entries > most_entries) return;
    const int8_t zero = zero_code(grid, block);
    const int8_t* in = codes.data();
    uint32_t found = 0;
#pragma omp simd reduction(+ : found)
    for (int64_t i = first; i < last; ++i) found += in[i] != zero ? 1 : 0;
    entries += found;
  });
  return entries <= most_entries;
}

// The cheapest sparse form, if it beats the dense one.
std::optional<SparseEntries> choose_sparse(const WeightGrid& grid, std::span<const int8_t> codes) {
  if (!sparse_may_pay(grid, codes)) return std::nullopt;
  std::array<int64_t, kWidestStep + 1> counts{};
  const auto add_fillers = [&](int64_t skipped, int64_t times) {
    for (int bits = kNarrowestStep; bits <= kWidestStep; ++bits) counts[bits] += skipped / ((1 << bits) - 1) * times;
  };
  std::array<int64_t, 256> short_runs{};
  int64_t entries = 0;
  int64_t previous = 0;
  for_each_block(grid, 0, grid.rows(), [&](size_t block, int64_t first, int64_t last) {
    const int8_t zero = zero_code(grid, block);
    for (int64_t i = first; i < last; ++i) {
      const bool listed = codes[i] != zero;
      const int64_t skipped = std::max<int64_t>(i - previous - 1, 0);
      if (skipped < std::ssize(short_runs)) {
        short_runs[skipped] += listed ? 1 : 0;
      } else if (listed) {
        add_fillers(skipped, 1);
      }
      entries += listed ? 1 : 0;
      previous = listed ? i : previous;
    }
  });
  add_fillers(std::ssize(codes) - 1 - previous, 1);
  for (int64_t skipped = 0; skipped < std::ssize(short_runs); ++skipped) add_fillers(skipped, short_runs[skipped]);

  std::optional<SparseEntries> best;
  for (int bits = kNarrowestStep; bits <= kWidestStep; ++bits) {
    const SparseEntries candidate{entries + counts[bits], bits};
    if (parts_of(grid, candidate).end < parts_of(grid, best).end) best = candidate;
  }
  return best;
}

bool write_sparse(const WeightGrid& grid, std::span<const int8_t> codes, SparseEntries sparse, uint8_t* stream) {
  const StreamParts parts = parts_of(grid, sparse);
  const auto count = static_cast<uint32_t>(sparse.count);
  std::memcpy(stream + parts.steps - kSparseCountBytes, &count, sizeof(count));
  stream[parts.steps - 1] = static_cast<uint8_t>(sparse.step_bits);

  std::vector<int8_t> listed;
  listed.reserve(count);
  int64_t previous = 0;
  for_each_block(grid, 0, grid.rows(), [&](size_t block, int64_t first, int64_t last) {
    const int8_t zero = zero_code(grid, block);
    for (int64_t i = first; i < last; ++i) {
      if (codes[i] == zero && i - previous < sparse.longest_step()) continue;
      write_field(stream + parts.steps, sparse.step_bits, std::ssize(listed), static_cast<int>(i - previous));
      listed.push_back(codes[i]);
      previous = i;
    }
  });
  return pack_biased(listed, grid.bits, stream + parts.indices);
}

void read_sparse(const PackedWeights& weights, SparseEntries sparse, int64_t first_row, std::span<int8_t> codes) {
  const int64_t row_size = weights.row_size();
  for_each_block(weights, first_row, std::ssize(codes) / row_size, [&](size_t block, int64_t first, int64_t last) {
    std::fill(codes.begin() + first, codes.begin() + last, zero_code(weights, block));
  });
  const StreamParts parts = parts_of(weights, sparse);
  const auto* stream = weights.stream.data<uint8_t>();
  int64_t position = -first_row * row_size;
  for (int64_t entry = 0; entry < sparse.count; ++entry) {
    position += read_field(stream + parts.steps, sparse.step_bits, entry);
    if (position >= std::ssize(codes)) break;
    if (position < 0) continue;
    codes[position] =
        static_cast<int8_t>(read_field(stream + parts.indices, weights.bits, entry) - half_range(weights));
  }
}

void check_grid(const WeightGrid& grid) {
  require(grid.bits >= 2 && grid.bits <= 8, "packed weights have {} bits; 2 to 8 are accepted", grid.bits);
  if (grid.shape.size() < 2 || element_count(grid.shape) == 0) {
    fail("packed weights have shape {}; they need rows and channels", to_string(grid.shape));
  }
  require(grid.block >= 0, "packed weights have a block size of {}; it must be 0 or more", grid.block);
  const int64_t blocks = grid.rows() * grid.blocks();
  require(std::ssize(grid.scales) == blocks && (grid.symmetric() || std::ssize(grid.offsets) == blocks),
          "packed weights have {} scales and {} offsets for {} blocks", grid.scales.size(), grid.offsets.size(),
          blocks);
}

// Steps must reach the end, so that a short stream cannot stand for a vast tensor.
void check_steps(const PackedWeights& weights, SparseEntries sparse) {
  const uint8_t* steps = weights.stream.data<uint8_t>() + parts_of(weights, sparse).steps;
  int64_t position = 0;
  for (int64_t entry = 0; entry < sparse.count; ++entry) position += read_field(steps, sparse.step_bits, entry);
  const int64_t size = element_count(weights.shape);
  require(position < size && size - position <= sparse.longest_step(),
          "a sparse weight stream ends at position {} of {}", position, size);
}

int64_t whole_rows(const PackedWeights& weights, int64_t first_row, size_t count) {
  const int64_t rows = static_cast<int64_t>(count) / weights.row_size();
  if (rows * weights.row_size() != static_cast<int64_t>(count) || first_row < 0 || first_row + rows > weights.rows()) {
    throw std::out_of_range("packed weights are read in whole rows");
  }
  return rows;
}

}  // namespace

bool has_wide_header(const WeightGrid& grid) {
  return std::ranges::max(header_dims(grid)) > std::numeric_limits<uint16_t>::max();
}

std::shared_ptr<const PackedWeights> pack_weights(WeightGrid grid, std::span<const int8_t> codes, bool allow_sparse) {
  check_grid(grid);
  if (std::ssize(codes) != element_count(grid.shape)) throw std::invalid_argument("one code is needed per weight");
  // Streams outlive the buffers around them, whose memory the heap would otherwise keep: 70% more, over a model.
  if (codes.size() >= kLargeLayer) malloc_trim(0);
  const std::optional<SparseEntries> sparse = allow_sparse ? choose_sparse(grid, codes) : std::nullopt;
  const StreamParts parts = parts_of(grid, sparse);
  const Tensor stream = sparse ? Tensor::zeros(DType::U8, {parts.end}) : Tensor(DType::U8, {parts.end});
  auto* bytes = stream.data<uint8_t>();

  const bool fits =
      sparse ? write_sparse(grid, codes, *sparse, bytes) : pack_biased(codes, grid.bits, bytes + parts.indices);
  if (!fits) throw std::invalid_argument(fmt::format("a weight code does not fit in {} bits", grid.bits));
  std::ranges::copy(shape_header(grid), bytes);
  std::ranges::copy(code_table(grid), bytes + parts.table);
  return std::make_shared<const PackedWeights>(PackedWeights{std::move(grid), stream, sparse.has_value()});
}

void validate(const PackedWeights& weights) {
  check_grid(weights);
  const auto all_finite = [](const std::vector<float>& numbers) {
    return std::ranges::all_of(numbers, [](float number) { return std::isfinite(number); });
  };
  require(all_finite(weights.scales) && all_finite(weights.offsets), "packed weights have a scale that is not finite");

  const int64_t size = std::ssize(weights.stream.bytes());
  require(size >= shape_header_size(weights) + kSparseCountBytes, "a weight stream has only {} bytes", size);
  const std::optional<SparseEntries> sparse = entries_of(weights);
  if (sparse && (sparse->step_bits < kNarrowestStep || sparse->step_bits > kWidestStep)) {
    fail("a sparse weight stream has steps of {} bits; 2 to 8 are accepted", sparse->step_bits);
  }
  const StreamParts parts = parts_of(weights, sparse);
  require(size == parts.end, "a weight stream has {} bytes, but its contents take {}", size, parts.end);

  const auto holds = [&](int64_t offset, const std::vector<uint8_t>& expected) {
    return std::equal(expected.begin(), expected.end(), weights.stream.data<uint8_t>() + offset);
  };
  require(holds(0, shape_header(weights)), "a weight stream's header does not match shape {}",
          to_string(weights.shape));
  require(holds(parts.table, code_table(weights)), "a weight stream's table is not that of {} bits", weights.bits);
  if (sparse) check_steps(weights, *sparse);
}

void unpack_codes(const PackedWeights& weights, int64_t first_row, std::span<int8_t> codes) {
  whole_rows(weights, first_row, codes.size());
  if (const auto sparse = entries_of(weights)) return read_sparse(weights, *sparse, first_row, codes);
  const uint8_t* indices = weights.stream.data<uint8_t>() + parts_of(weights, std::nullopt).indices;
  unpack_biased(indices, weights.bits, first_row * weights.row_size(), codes);
}

void unpack_values(const PackedWeights& weights, int64_t first_row, std::span<float> values) {
  constexpr int64_t kCachedCodes = 1 << 14;
  const int64_t rows = whole_rows(weights, first_row, values.size());
  const int64_t row_size = weights.row_size();
  const int64_t rows_at_once = weights.sparse ? rows : std::min(rows, ceil_div(kCachedCodes, row_size));
  std::vector<int8_t> codes;
  for (int64_t row = 0; row < rows; row += rows_at_once) {
    const int64_t count = std::min(rows_at_once, rows - row);
    codes.resize(static_cast<size_t>(count * row_size));
    unpack_codes(weights, first_row + row, codes);
    const int8_t* in = codes.data();
    float* out = values.data() + row * row_size;
    for_each_block(weights, first_row + row, count, [&, in, out](size_t block, int64_t first, int64_t last) {
      const float scale = weights.scales[block];
      const float offset = weights.symmetric() ? 0 : weights.offsets[block];
#pragma omp simd
      for (int64_t i = first; i < last; ++i) out[i] = static_cast<float>(in[i]) * scale + offset;
    });
  }
}

Tensor unpack(const PackedWeights& weights) {
  Tensor values(DType::F32, weights.shape);
  unpack_values(weights, 0, values.values<float>());
  return values;
}

}  // namespace bitfold
