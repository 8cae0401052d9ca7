#include "quantizer/ranges.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "quantizer/simd.h"

namespace bitfold::quantizer {
namespace {

constexpr int kBins = Histogram::kBins;
constexpr float kSteps = 255;
// A channel that was all but silent in calibration is treated as this loud, relative to the loudest.
constexpr float kQuietestChannel = 1.0F / 64;

double total_of(std::span<const double> counts) { return std::accumulate(counts.begin(), counts.end(), 0.0); }

// How many bins can be dropped from one end before `enough(count dropped, their total distance in bins)`.
template <class Enough>
int bins_to_drop(const Histogram& histogram, bool from_top, const Enough& enough) {
  double count = 0;
  double distance = 0;
  for (int dropped = 0; dropped < kBins; ++dropped) {
    const double here = histogram.counts[static_cast<size_t>(from_top ? kBins - 1 - dropped : dropped)];
    distance += count + here / 2;
    count += here;
    if (enough(count, distance, dropped + 1)) return dropped;
  }
  return 0;
}

template <class Enough>
Range trimmed(const Histogram& histogram, const Enough& enough) {
  return {std::min(histogram.edge(bins_to_drop(histogram, false, enough)), 0.0F),
          std::max(histogram.edge(kBins - bins_to_drop(histogram, true, enough)), 0.0F)};
}

// Moving an end inwards adds clipping error at twice the clipped distance, and saves rounding error at the slope of
// count * (width / 255)^2 / 12. The sum is least where the two meet.
Range least_squares_range(const Histogram& histogram) {
  const double slope = total_of(histogram.counts) / (12 * kSteps * kSteps);
  return trimmed(histogram,
                 [&](double, double distance, int dropped) { return distance >= slope * (kBins - dropped); });
}

Range percentile_range(const Histogram& histogram, double percentile) {
  const double allowed = (total_of(histogram.counts) + histogram.zeros) * (1 - percentile / 100);
  return trimmed(histogram, [&](double count, double, int) { return count > allowed; });
}

// Of the bins [first, last) with the rest folded into the ends, from those bins merged into 256 levels.
double merging_divergence(std::span<const double> counts, size_t first, size_t last) {
  const std::span<const double> kept = counts.subspan(first, last - first);
  std::vector<double> clipped(kept.begin(), kept.end());
  clipped.front() += total_of(counts.first(first));
  clipped.back() += total_of(counts.subspan(last));
  const double total = total_of(counts);
  const double kept_total = total_of(kept);
  if (kept_total == 0) return INFINITY;
  double divergence = 0;
  for (size_t level = 0; level < 256; ++level) {
    const size_t begin = level * kept.size() / 256;
    const size_t size = (level + 1) * kept.size() / 256 - begin;
    const std::span<const double> members = std::span(clipped).subspan(begin, size);
    const auto occupied = static_cast<double>(std::ranges::count_if(members, [](double count) { return count > 0; }));
    const double merged = std::max(total_of(kept.subspan(begin, size)), 1e-4) / occupied / kept_total;
    for (const double count : members) divergence += count > 0 ? count / total * std::log(count / total / merged) : 0;
  }
  return divergence;
}

Range least_divergence_range(const Histogram& histogram) {
  constexpr int kTries = 128;
  // A value that recurs, such as a blank background's, fills one bin that any merging would smear. That says nothing
  // about the range, so such spikes are levelled with their neighbours.
  std::vector<double> counts = histogram.counts;
  for (size_t bin = 1; bin + 1 < counts.size(); ++bin) {
    counts[bin] = std::min(counts[bin], 2 * std::max(histogram.counts[bin - 1], histogram.counts[bin + 1]) + 8);
  }
  Range best = histogram.range;
  double least = INFINITY;
  const float reach = std::max(-histogram.range.min, histogram.range.max);
  for (int step = kTries; step > 0; --step) {
    const float limit = reach * static_cast<float>(step) / kTries;
    const int first = histogram.bin_of(-limit);
    const int last = histogram.bin_of(limit) + 1;
    if (last - first < 256) break;
    const double divergence = merging_divergence(counts, static_cast<size_t>(first), static_cast<size_t>(last));
    if (divergence >= least) continue;
    least = divergence;
    best = {std::max(histogram.range.min, -limit), std::min(histogram.range.max, limit)};
  }
  return best;
}

double decibels(double signal, double noise) { return noise > 0 && signal > 0 ? 10 * std::log10(signal / noise) : 200; }

}  // namespace

Range calibrate(const Histogram& histogram, CalibrationMethod method, double percentile) {
  Range range = histogram.range;
  switch (method) {
    case CalibrationMethod::LeastSquares: range = least_squares_range(histogram); break;
    case CalibrationMethod::Percentile: range = percentile_range(histogram, percentile); break;
    case CalibrationMethod::Kl: range = least_divergence_range(histogram); break;
    case CalibrationMethod::MinMax: break;
  }
  return range.max > range.min ? range : histogram.range;
}

std::vector<Range> channel_ranges(std::span<const Range> observed, Range whole, std::span<const float> importance,
                                  float tightness) {
  std::vector<Range> ranges;
  std::vector<float> weights;
  float loudest = 0;
  for (size_t c = 0; c < observed.size(); ++c) {
    ranges.push_back({std::max(observed[c].min, whole.min), std::min(observed[c].max, whole.max)});
    weights.push_back(importance.empty() ? 1 : std::sqrt(importance[c]) + 1e-12F);
    loudest = std::max(loudest, (ranges[c].max - ranges[c].min) * weights[c]);
  }
  if (loudest == 0) return {whole};
  for (size_t c = 0; c < ranges.size(); ++c) {
    Range& range = ranges[c];
    const float width = range.max - range.min;
    const float loudness = std::max(width * weights[c] / loudest, kQuietestChannel);
    const float wanted = loudest / weights[c] * std::pow(loudness, tightness);
    const float room = whole.max - whole.min - width;
    const float share = room > 0 ? std::clamp((wanted - width) / room, 0.0F, 1.0F) : 0;
    range = {range.min + share * (whole.min - range.min), range.max + share * (whole.max - range.max)};
  }
  return ranges;
}

Quantization quantization_for(std::span<const Range> ranges, int64_t axis, bool symmetric) {
  Quantization result{.axis = ranges.size() > 1 ? axis : 1};
  for (const Range range : ranges) {
    const float low = std::min(range.min, 0.0F);
    // A tensor that never moved still needs a scale, and one that suits values of ordinary size.
    const float high = range.max - low > 1e-18F ? std::max(range.max, 0.0F) : 1;
    const float scale = symmetric ? std::max(-low, high) / 127 : (high - low) / kSteps;
    result.scales.push_back(std::max(scale, 1e-20F));
    result.zero_points.push_back(symmetric ? 128 : static_cast<uint8_t>(nearest_within(-low / scale, 0, kSteps)));
  }
  return result;
}

RoundingQuality rounding_quality(const Matrix& rows, const Quantization& quantization,
                                 std::span<const float> importance, bool typical_row) {
  if (rows.rows < 2) return {decibels(0, 0), decibels(0, 0)};
  const auto channels = static_cast<size_t>(rows.columns);
  const int64_t count = std::min<int64_t>(rows.rows, 256);
  const auto row_at = [&](int64_t index) { return rows[index * rows.rows / count]; };
  std::vector<float> centres(channels);
  std::vector<float> column(static_cast<size_t>(count));
  for (size_t c = 0; c < channels; ++c) {
    for (int64_t r = 0; r < count; ++r) column[static_cast<size_t>(r)] = row_at(r)[c];
    if (typical_row) std::ranges::nth_element(column, column.begin() + count / 2);
    centres[c] = typical_row ? column[column.size() / 2]
                             : std::accumulate(column.begin(), column.end(), 0.0F) / static_cast<float>(count);
  }
  std::vector<double> signals;
  std::vector<double> row_noises;
  double noise = 0;
  for (int64_t r = 0; r < count; ++r) {
    const float* row = row_at(r);
    Range range;
    double signal = 0;
    double exposed = 0;
    for (size_t c = 0; c < channels; ++c) {
      const double weight = importance.empty() ? 1 : importance[c];
      const double step = quantization.scale(static_cast<int64_t>(c));
      range = {lesser(range.min, row[c]), greater(range.max, row[c])};
      // A constant tensor has no variance, yet is served well enough if its value is.
      signal += weight * (std::pow(row[c] - centres[c], 2) + 0.01 * centres[c] * centres[c]);
      noise += weight * std::min(step * step / 12, static_cast<double>(row[c]) * row[c]);
      exposed += weight * static_cast<double>(row[c] != 0);
    }
    signals.push_back(signal);
    row_noises.push_back(exposed * std::pow((range.max - range.min) / kSteps, 2) / 12);
  }
  const auto summary = [&](std::vector<double>& values) {
    std::ranges::sort(values);
    return typical_row ? values[values.size() / 2] : total_of(values) / static_cast<double>(count);
  };
  const double signal = summary(signals);
  return {decibels(signal, noise / static_cast<double>(count)), decibels(signal, summary(row_noises))};
}

}  // namespace bitfold::quantizer
