#include "runtime_min/conv/panels.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "encoder/idst.h"
#include "graph/error.h"
#include "runtime_min/kernels/bit_planes.h"
#include "runtime_min/kernels/convert.h"
#include "runtime_min/kernels/staging.h"
#include "runtime_min/threads.h"

namespace bitfold {
namespace {

// More products of bytes than this could overflow a 32-bit sum.
constexpr int64_t kLongestSum = 1 << 16;

int64_t all_taps(const Shape& shape) { return dim_product(shape, 2, shape.size()); }

// Reads rows of codes from any stream. A sparse one cannot be entered midway, so it is unpacked once.
class CodeRows {
 public:
  explicit CodeRows(const PackedWeights* weights) : weights_(weights) {
    if (weights == nullptr || !weights->sparse) return;
    all_ = Tensor(DType::I8, weights->shape);
    unpack_codes(*weights, 0, all_.values<int8_t>());
  }

  Tensor read(int64_t first, int64_t count) const {
    if (all_) return all_.rows(first, count);
    Tensor rows(DType::I8, {count, weights_->row_size()});
    unpack_codes(*weights_, first, rows.values<int8_t>());
    return rows;
  }

 private:
  const PackedWeights* weights_;
  Tensor all_;
};

std::vector<PanelPlace> cut_into_panels(int64_t groups, int64_t group_columns, int64_t group_channels) {
  const int64_t width = panel_width();
  std::vector<PanelPlace> places;
  for (int64_t group = 0; group < groups; ++group) {
    for (int64_t first = 0; first < group_columns; first += width) {
      places.push_back({group * group_columns + first, std::min(width, group_columns - first), group * group_channels});
    }
  }
  return places;
}

std::vector<ChannelRun> cut_into_blocks(const WeightSource& source) {
  const int64_t channels = source.shape()[1];
  const int64_t block = source.packed != nullptr ? source.packed->block_channels() : channels;
  int64_t longest = block;
  if (source.integer()) {
    require(std::ssize(source.taps) <= kLongestSum / 8, "an integer layer has {} kernel taps; the limit is {}",
            source.taps.size(), kLongestSum / 8);
    longest = kLongestSum / std::max<int64_t>(std::ssize(source.taps), 1) / 8 * 8;
  }
  std::vector<ChannelRun> runs;
  for (int64_t start = 0; start < channels; start += block) {
    const int64_t end = std::min(start + block, channels);
    for (int64_t first = start; first < end; first += longest) runs.push_back({first, std::min(longest, end - first)});
  }
  return runs;
}

// Puts one row's weights in step order. Gaps at the end of a step are left alone.
template <class T>
void order_by_step(const WeightSource& source, const Panels& panels, const T* row, T* ordered) {
  const int64_t taps = all_taps(source.shape());
  for (const ChannelRun& block : panels.blocks) {
    for (const int64_t tap : source.taps) {
      const T* from = row + block.first * taps + tap;
      if (taps == 1) {
        std::copy_n(from, block.count, ordered);
      } else {
        for (int64_t channel = 0; channel < block.count; ++channel) ordered[channel] = from[channel * taps];
      }
      ordered += round_up(block.count, panels.step_depth);
    }
  }
}

// Fills in one column's scales and sums. `zero_points` are in step order too, with zeros in the gaps.
void describe_column(const WeightSource& source, int64_t panel, int64_t column, const int8_t* ordered,
                     const uint8_t* zero_points, Panels& panels) {
  const PackedWeights& grid = *source.packed;
  const int64_t first_scale = (panels.first_column(panel) + column) * grid.blocks();
  double zero_point_sum = 0;
  for (size_t block = 0; block < panels.blocks.size(); ++block) {
    const int64_t from = first_scale + panels.blocks[block].first / grid.block_channels();
    const int64_t to = (panel * std::ssize(panels.blocks) + static_cast<int64_t>(block)) * panels.width + column;
    panels.scales[to] = grid.scales[from];
    if (!grid.symmetric()) panels.offsets[to] = grid.offsets[from];
    if (!source.integer()) continue;

    const int64_t count = panels.block_steps[block] * panels.step_depth;
    int32_t products = 0;
    for (int64_t i = 0; i < count; ++i)
      products += static_cast<int16_t>(ordered[i]) * static_cast<int16_t>(zero_points[i]);
    zero_point_sum += static_cast<double>(grid.scales[from]) * products;
    if (!grid.symmetric()) {
      zero_point_sum += static_cast<double>(grid.offsets[from]) * static_cast<double>(sum_codes(zero_points, count));
    }
    if (!panels.code_sums.empty()) panels.code_sums[to] = std::accumulate(ordered, ordered + count, 0);
    ordered += count;
    zero_points += count;
  }
  if (source.integer()) panels.zero_point_sums[panel * panels.width + column] = static_cast<float>(zero_point_sum);
}

Tensor zero_points_by_step(const WeightSource& source, const Panels& panels, int64_t panel) {
  Tensor ordered = Tensor::zeros(DType::U8, {panels.steps * panels.step_depth});
  uint8_t* to = ordered.data<uint8_t>();
  for (const ChannelRun& block : panels.blocks) {
    for (size_t tap = 0; tap < source.taps.size(); ++tap, to += round_up(block.count, panels.step_depth)) {
      std::copy_n(source.zero_points.begin() + panels.places[panel].first_channel + block.first, block.count, to);
    }
  }
  return ordered;
}

int64_t unpacked_codes(const Panels& panels) {
  return round_up(panels.steps * panels.step_depth * panels.width, plane_group_codes());
}

const std::byte* byte_codes(const Panels& panels, int64_t panel) {
  const std::byte* stored = panels.storage.data<std::byte>() + panel * panels.panel_bytes;
  if (panels.bits == 8) return stored;
  std::byte* unpacked = thread_scratch(ScratchUse::Codes, unpacked_codes(panels));
  unpack_planes(stored, unpacked_codes(panels), panels.bits, reinterpret_cast<int8_t*>(unpacked));
  return unpacked;
}

void pack_float_panel(const WeightSource& source, int64_t panel, Panels& panels) {
  const Tensor rows = source.floats.rows(panels.first_column(panel), panels.columns(panel));
  const int64_t row_size = rows.size() / panels.columns(panel);
  const Tensor ordered = Tensor::zeros(DType::F32, {panels.width, panels.steps});
  for (int64_t column = 0; column < panels.columns(panel); ++column) {
    order_by_step(source, panels, rows.data<float>() + column * row_size,
                  ordered.data<float>() + column * panels.steps);
  }
  // Some CPUs multiply subnormal numbers a hundred times more slowly.
  for (float& weight : ordered.values<float>())
    weight = std::abs(weight) < std::numeric_limits<float>::min() ? 0 : weight;
  transpose_matrix(ordered.data<void>(), panels.steps, panels.storage.data<std::byte>() + panel * panels.panel_bytes,
                   panels.width, panels.width, panels.steps, kStepBytes);
}

void pack_code_panel(const WeightSource& source, const CodeRows& code_rows, int64_t panel, Panels& panels) {
  const Tensor rows = code_rows.read(panels.first_column(panel), panels.columns(panel));
  const int64_t length = panels.steps * panels.step_depth;
  const Tensor ordered = Tensor::zeros(DType::I8, {panels.width, length});
  const Tensor zero_points = source.integer() ? zero_points_by_step(source, panels, panel) : Tensor();
  for (int64_t column = 0; column < panels.columns(panel); ++column) {
    int8_t* to = ordered.data<int8_t>() + column * length;
    order_by_step(source, panels, rows.data<int8_t>() + column * source.packed->row_size(), to);
    describe_column(source, panel, column, to, zero_points.data<uint8_t>(), panels);
  }

  const Tensor codes = Tensor::zeros(DType::I8, {unpacked_codes(panels)});
  transpose_matrix(ordered.data<void>(), panels.steps, codes.data<void>(), panels.width, panels.width, panels.steps,
                   static_cast<size_t>(panels.step_depth));
  if (source.integer()) {
    panels.lane_runs[panel] = lane_run(codes.data<std::byte>(), panels.block_steps.data(), std::ssize(panels.blocks));
  }
  std::byte* stored = panels.storage.data<std::byte>() + panel * panels.panel_bytes;
  if (source.packed->bits < 8) {
    pack_planes(codes.data<int8_t>(), codes.size(), source.packed->bits, stored);
  } else {
    std::ranges::copy(codes.bytes(), stored);
  }
}

void allocate_column_tables(Panels& panels, bool with_offsets) {
  const auto by_block = static_cast<size_t>(panels.count() * std::ssize(panels.block_steps) * panels.width);
  panels.scales.resize(by_block);
  if (with_offsets) panels.offsets.resize(by_block);
  if (panels.integer() && multiplies_signed_bytes()) panels.code_sums.resize(by_block);
  panels.zero_point_sums.resize(static_cast<size_t>(panels.count() * panels.width));
  panels.lane_runs.resize(static_cast<size_t>(panels.count()));
}

// Writes one channel's taps into its lane of a depthwise panel, whose steps have 4 / sizeof(T) places each.
template <class T, class Tap>
void place_taps(const WeightSource& source, int64_t taps_per_step, int64_t panel_width, const Tap& tap_at, T* lane) {
  constexpr int64_t kPlaces = kStepBytes / sizeof(T);
  const int64_t row_steps = ceil_div(source.window_width, taps_per_step);
  for (int64_t i = 0; i < std::ssize(source.taps); ++i) {
    const int64_t x = i % source.window_width;
    const int64_t step = i / source.window_width * row_steps + x / taps_per_step;
    lane[step * panel_width * kPlaces + x % taps_per_step] = static_cast<T>(tap_at(source.taps[i]));
  }
}

// Offsets are a second block, whose codes are all 1.
void pack_depthwise_codes(const WeightSource& source, Panels& panels) {
  const PackedWeights& grid = *source.packed;
  const Tensor codes = CodeRows(&grid).read(0, grid.rows());
  const int64_t blocks = std::ssize(panels.block_steps);
  for (int64_t channel = 0; channel < grid.rows(); ++channel) {
    const int64_t panel = channel / panels.width;
    const int64_t column = channel % panels.width;
    double zero_point_sum = 0;
    for (int64_t block = 0; block < blocks; ++block) {
      const auto code_at = [&](int64_t tap) {
        return block == 0 ? codes.data<int8_t>()[channel * grid.taps() + tap] : 1;
      };
      std::byte* lane = panels.storage.data<std::byte>() + panel * panels.panel_bytes +
                        (block * panels.block_steps[0] * panels.width + column) * kStepBytes;
      if (depthwise_depth() == 4) {
        place_taps(source, panels.step_depth, panels.width, code_at, reinterpret_cast<int8_t*>(lane));
      } else {
        place_taps(source, panels.step_depth, panels.width, code_at, reinterpret_cast<int16_t*>(lane));
      }
      int32_t sum = 0;
      for (const int64_t tap : source.taps) sum += code_at(tap);
      const int64_t at = (panel * blocks + block) * panels.width + column;
      panels.scales[at] = block == 0 ? grid.scales[channel] : grid.offsets[channel];
      if (!panels.code_sums.empty()) panels.code_sums[at] = sum;
      zero_point_sum += static_cast<double>(panels.scales[at]) * sum * source.zero_points[channel];
    }
    panels.zero_point_sums[channel] = static_cast<float>(zero_point_sum);
  }
}

}  // namespace

Panels pack_panels(const WeightSource& source) {
  Panels panels{.multiplier = source.integer() ? Multiplier::Bytes : Multiplier::Floats,
                .places = cut_into_panels(source.groups, source.shape()[0] / source.groups, source.shape()[1]),
                .step_depth = source.integer() ? kStepBytes : 1,
                .blocks = cut_into_blocks(source)};
  for (const ChannelRun& block : panels.blocks) {
    const int64_t steps = ceil_div(block.count, panels.step_depth) * std::ssize(source.taps);
    panels.block_steps.push_back(static_cast<int32_t>(steps));
    panels.steps += steps;
  }
  panels.panel_bytes = panels.steps * panels.width * kStepBytes;
  if (source.packed != nullptr) {
    panels.bits = source.integer() && source.packed->bits == 8 ? 0 : source.packed->bits;
    panels.panel_bytes = unpacked_codes(panels) / 8 * source.packed->bits;
    allocate_column_tables(panels, !source.packed->symmetric());
  }
  panels.storage = Tensor(DType::I32, {panels.count(), panels.panel_bytes / kStepBytes});
  const CodeRows code_rows(source.packed);
  parallel_ranges(panels.count(), panels.panel_bytes, [&](int64_t first, int64_t last) {
    for (int64_t panel = first; panel < last; ++panel) {
      source.packed != nullptr ? pack_code_panel(source, code_rows, panel, panels)
                               : pack_float_panel(source, panel, panels);
    }
  });
  return panels;
}

Panels pack_depthwise_panels(const WeightSource& source, int64_t taps_per_step) {
  Panels panels{.multiplier = source.integer() ? Multiplier::DepthwiseIntegers : Multiplier::DepthwiseFloats,
                .places = cut_into_panels(1, source.shape()[0], 0),
                .step_depth = taps_per_step};
  require(std::ssize(source.taps) <= kLongestSum, "a depthwise layer has {} kernel taps; the limit is {}",
          source.taps.size(), kLongestSum);
  const int64_t window_rows = source.taps.empty() ? 0 : std::ssize(source.taps) / source.window_width;
  const int64_t steps = window_rows * ceil_div(source.window_width, taps_per_step);
  panels.block_steps.assign(source.integer() && !source.packed->symmetric() ? 2 : 1, static_cast<int32_t>(steps));
  panels.steps = steps * std::ssize(panels.block_steps);
  panels.panel_bytes = panels.steps * panels.width * kStepBytes;
  panels.storage = Tensor::zeros(DType::I32, {panels.count(), panels.steps, panels.width});
  if (source.integer()) {
    allocate_column_tables(panels, false);
    pack_depthwise_codes(source, panels);
    return panels;
  }
  const Tensor weights = source.packed != nullptr ? unpack(*source.packed) : source.floats;
  for (int64_t channel = 0; channel < source.shape()[0]; ++channel) {
    const float* row = weights.data<float>() + channel * all_taps(weights.shape());
    float* lane = panels.storage.data<float>() + channel / panels.width * steps * panels.width + channel % panels.width;
    place_taps(
        source, 1, panels.width, [&](int64_t tap) { return std::fpclassify(row[tap]) == FP_SUBNORMAL ? 0 : row[tap]; },
        lane);
  }
  return panels;
}

CodePanel Panels::code_panel(int64_t panel) const {
  const int64_t first_scale = panel * std::ssize(block_steps) * width;
  return {reinterpret_cast<const int8_t*>(byte_codes(*this, panel)), block_steps.data(), std::ssize(block_steps),
          &scales[first_scale], offsets.empty() ? nullptr : &offsets[first_scale]};
}

void Panels::load(int64_t panel, TileJob& job) const {
  job.multiplier = multiplier;
  job.columns = columns(panel);
  job.weights = storage.data<std::byte>() + panel * panel_bytes;
  if (bits == 0 && panel + 1 < count())
    job.next_weights = {job.weights + panel_bytes, static_cast<size_t>(panel_bytes)};
  job.nibbles = integer() && bits == 4 && job.rows == 1;
  if (integer()) {
    job.lane_run = lane_runs[panel];
    job.code_sums = code_sums.empty() ? nullptr : &code_sums[panel * std::ssize(block_steps) * width];
  }
  if (weight_only()) {
    std::byte* floats = thread_scratch(ScratchUse::Weights, steps * width * kStepBytes);
    dequantize_panel(code_panel(panel), reinterpret_cast<float*>(floats));
    job.weights = floats;
  } else if (bits != 0 && !job.nibbles) {
    job.weights = byte_codes(*this, panel);
  }
}

}  // namespace bitfold
