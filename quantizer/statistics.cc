#include "quantizer/statistics.h"

#include <algorithm>
#include <cmath>

#include "quantizer/simd.h"
#include "runtime_min/threads.h"

namespace bitfold::quantizer {
namespace {

constexpr int64_t kSampledValues = 32768;
constexpr int64_t kLeastSampledRows = 32;
// Rows of a narrow tensor are taken several at a time, to fill the vectors.
constexpr int64_t kLeastRun = 64;

// Rows of `extremes`: the least values, the greatest, and a sum that only infinity or NaN moves from zero.
BITFOLD_SIMD void widen_extremes(const float* values, int64_t count, Matrix& extremes) {
  float* __restrict low = extremes[0];
  float* __restrict high = extremes[1];
  float* __restrict poison = extremes[2];
  for (int64_t first = 0; first < count; first += extremes.columns) {
    const float* __restrict run = values + first;
    const int64_t length = std::min(extremes.columns, count - first);
    for (int64_t i = 0; i < length; ++i) {
      low[i] = lesser(run[i], low[i]);
      high[i] = greater(run[i], high[i]);
      poison[i] += run[i] * 0;
    }
  }
}

void count_values(Histogram& histogram, std::span<const float> values, double weight) {
  // Zeros go to a bin past the end: a branch on them would be mispredicted half the time.
  std::vector<uint32_t> counts(Histogram::kBins + 1);
  const float low = histogram.range.min;
  const float per_unit = Histogram::kBins / greater(histogram.range.max - low, 1e-30F);
  for (const float value : values) {
    const auto bin = static_cast<size_t>(static_cast<int>(lesser((value - low) * per_unit, Histogram::kBins - 1)));
    ++counts[bin + static_cast<size_t>(value == 0) * (Histogram::kBins - bin)];
  }
  for (size_t bin = 0; bin < Histogram::kBins; ++bin) histogram.counts[bin] += weight * counts[bin];
  histogram.zeros += weight * counts.back();
}

Matrix sample_rows(const std::vector<Tensor>& tensors, int64_t rows, int64_t channels) {
  Matrix sample(std::min(rows, std::max(kLeastSampledRows, kSampledValues / channels)), channels);
  size_t tensor = 0;
  int64_t start = 0;
  for (int64_t i = 0; i < sample.rows; ++i) {
    const int64_t first = i * rows / sample.rows;
    // A regular step would alias with the width.
    const int64_t row = first + i * 7919 % ((i + 1) * rows / sample.rows - first);
    while (row >= start + tensors[tensor].size() / channels) start += tensors[tensor++].size() / channels;
    std::copy_n(tensors[tensor].data<float>() + (row - start) * channels, channels, sample[i]);
  }
  return sample;
}

}  // namespace

int Histogram::bin_of(float value) const {
  const float share = (value - range.min) / greater(range.max - range.min, 1e-30F);
  return static_cast<int>(lesser(greater(share * kBins, 0), kBins - 1));
}

Statistics measure_statistics(const std::vector<Tensor>& tensors, bool exhaustive) {
  int64_t channels = std::max<int64_t>(tensors.front().shape()[1], 1);
  if (std::ranges::any_of(tensors, [&](const Tensor& tensor) { return tensor.shape()[1] != channels; })) channels = 1;
  std::vector<Matrix> extremes(tensors.size(), Matrix(3, channels * (channels < kLeastRun ? 8 : 1)));
  parallel_for(std::ssize(tensors), [&](int64_t index) {
    const Tensor& tensor = tensors[static_cast<size_t>(index)];
    widen_extremes(tensor.data<float>(), tensor.size(), extremes[static_cast<size_t>(index)]);
  });

  Statistics result{.channels = std::vector<Range>(static_cast<size_t>(channels))};
  Range& whole = result.histogram.range;
  for (const Matrix& own : extremes) {
    for (int64_t first = 0; first < own.columns; first += channels) {
      for (int64_t i = 0; i < channels; ++i) {
        Range& range = result.channels[static_cast<size_t>(i)];
        range = {lesser(range.min, own[0][first + i]), greater(range.max, own[1][first + i])};
        result.finite &= own[2][first + i] == 0;
      }
    }
  }
  std::vector<float> ends;
  for (const Range range : result.channels) {
    whole = {lesser(whole.min, range.min), greater(whole.max, range.max)};
    ends.insert(ends.end(), {range.min, range.max});
  }
  result.finite &= whole.max - whole.min < 1e30F;
  for (const Tensor& tensor : tensors) result.rows += tensor.size() / channels;
  result.histogram.counts.resize(Histogram::kBins);
  if (!result.finite || result.rows == 0) return result;

  result.sample = sample_rows(tensors, result.rows, channels);
  if (exhaustive) {
    for (const Tensor& tensor : tensors) count_values(result.histogram, tensor.values<float>(), 1);
    return result;
  }
  const double weight = static_cast<double>(result.rows) / static_cast<double>(result.sample.rows);
  count_values(result.histogram, result.sample.values, weight);
  if (weight > 1) count_values(result.histogram, ends, 1);
  return result;
}

}  // namespace bitfold::quantizer
