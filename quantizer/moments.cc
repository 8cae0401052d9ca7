#include "quantizer/moments.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <numeric>

#include "quantizer/patches.h"
#include "quantizer/simd.h"
#include "runtime_min/threads.h"

namespace bitfold::quantizer {
namespace {

// Patches are unfolded this many at a time. Depthwise layers do little with each, so theirs should stay in cache.
constexpr int64_t kChunkRows = 512;
constexpr int64_t kDepthwiseChunkElements = 32768;

struct Pick {
  size_t sample;
  int64_t position;
  float gain = 1;  // the patch counts by the square of this
};

// One position from each of `rows` equal runs through all the samples. A regular step would alias with the width.
std::vector<Pick> pick_positions(const std::vector<PatchGeometry>& geometries, int64_t rows) {
  int64_t total = 0;
  for (const PatchGeometry& geometry : geometries) total += geometry.output_positions();
  rows = std::min(rows, total);
  std::vector<Pick> picks;
  size_t sample = 0;
  int64_t start = 0;
  uint64_t random = 1;
  for (int64_t row = 0; row < rows; ++row) {
    random = random * 6364136223846793005U + 1442695040888963407U;
    const int64_t first = row * total / rows;
    const int64_t position = first + static_cast<int64_t>(random >> 33) % ((row + 1) * total / rows - first);
    while (position >= start + geometries[sample].output_positions()) start += geometries[sample++].output_positions();
    picks.push_back({sample, position - start});
  }
  return picks;
}

BITFOLD_SIMD void subtract_from(float* __restrict out, const float* values, int64_t count) {
  for (int64_t i = 0; i < count; ++i) out[i] -= values[i];
}

BITFOLD_SIMD void add_rows(const Matrix& rows, std::span<const Pick> picks, float* __restrict sums) {
  for (size_t row = 0; row < picks.size(); ++row) {
    const float* values = rows[static_cast<int64_t>(row)];
    const float weight = picks[row].gain * picks[row].gain;
    for (int64_t i = 0; i < rows.columns; ++i) sums[i] += weight * values[i];
  }
}

void apply_gains(Matrix& rows, std::span<const Pick> picks) {
  for (int64_t row = 0; row < std::ssize(picks); ++row) {
    const float gain = picks[static_cast<size_t>(row)].gain;
    if (gain != 1) std::transform(rows[row], rows[row] + rows.columns, rows[row], [&](float x) { return x * gain; });
  }
}

BITFOLD_SIMD float length_of(const float* values, int64_t count) {
  constexpr int64_t kLanes = 16;
  std::array<float, kLanes> sums{};
  for (int64_t first = 0; first < count; first += kLanes) {
    for (int64_t i = 0; i < kLanes; ++i) sums[i] += values[first + i] * values[first + i];
  }
  return std::sqrt(std::accumulate(sums.begin(), sums.end(), 0.0F));
}

// A few of a transformer's tokens can be hundreds of times as long as the rest. Each token is normalized before it is
// used, so their errors matter no more than the others', and would otherwise decide the whole fit.
void quieten_loud_tokens(const Observed& tokens, std::vector<Pick>& picks) {
  constexpr float kLoudest = 4;  // times the median
  const int64_t channels = tokens.tensors.front().shape()[1];
  const ChannelReader reader(tokens.quantization, channels);
  std::vector<float> token(static_cast<size_t>(round_up(channels, 16)));
  std::vector<float> lengths;
  for (const Pick& pick : picks) {
    reader.read(tokens.tensors[pick.sample], pick.position, 0, channels, token.data());
    lengths.push_back(lesser(length_of(token.data(), channels), std::numeric_limits<float>::max()));
  }
  std::vector<float> ranked = lengths;
  const auto median = ranked.begin() + std::ssize(ranked) / 2;
  std::ranges::nth_element(ranked, median);
  for (size_t i = 0; i < picks.size() && *median > 0; ++i) {
    if (lengths[i] > kLoudest * *median) picks[i].gain = std::min(picks[i].gain, kLoudest * *median / lengths[i]);
  }
}

// out += the column sums of a * b, element by element
BITFOLD_SIMD void add_column_products(const MatrixView& a, const MatrixView& b, float* out) {
  constexpr int64_t kTile = 32;
  int64_t first = 0;
  for (; first + kTile <= a.columns; first += kTile) {
    float sums[kTile];
    std::copy_n(out + first, kTile, sums);
    for (int64_t row = 0; row < a.rows; ++row) {
      const float* x = a.data + row * a.row_stride + first;
      const float* y = b.data + row * b.row_stride + first;
      for (int64_t i = 0; i < kTile; ++i) sums[i] += x[i] * y[i];
    }
    std::copy_n(sums, kTile, out + first);
  }
  for (int64_t row = 0; row < a.rows; ++row) {
    const float* x = a.data + row * a.row_stride;
    const float* y = b.data + row * b.row_stride;
    for (int64_t i = first; i < a.columns; ++i) out[i] += x[i] * y[i];
  }
}

struct LayerSizes {
  int64_t groups, channels, taps, outputs;  // the last three are per group

  int64_t patch() const { return channels * taps; }
  bool depthwise() const { return groups > 1 && channels == 1 && outputs == 1; }
};

// A run of patches. Their columns are [group, tap, channel], or [tap, group] in a depthwise layer.
struct Chunk {
  int64_t rows = 0;
  Matrix actual;
  Matrix missing;  // reference - actual
  Matrix errors;   // [rows, all outputs]
};

class Unfolder {
 public:
  Unfolder(const op::ConvT& conv, const Shape& weights, const LayerSizes& sizes, const LayerData& data)
      : sizes_(sizes),
        data_(data),
        reference_(data.reference.quantization, sizes.groups * sizes.channels),
        actual_(data.actual.quantization, sizes.groups * sizes.channels),
        reference_residual_(data.reference_residual.quantization, weights[0]),
        actual_residual_(data.actual_residual.quantization, weights[0]) {
    for (const Tensor& tensor : data.actual.tensors) geometries_.emplace_back(conv, weights, tensor.shape());
    const auto is_whole = [&](const Observed& residual) {
      return std::ranges::equal(residual.tensors, geometries_, {}, &Tensor::shape, &PatchGeometry::output_shape);
    };
    with_residual_ = is_whole(data.reference_residual) && is_whole(data.actual_residual);
  }

  const std::vector<PatchGeometry>& geometries() const { return geometries_; }
  bool with_residual() const { return with_residual_; }

  // Leaves only the residual's part in the chunk's errors.
  void unfold(std::span<const Pick> picks, Chunk& chunk) const {
    chunk.rows = std::ssize(picks);
    parallel_ranges(chunk.rows, chunk.actual.columns, [&](int64_t first, int64_t last) {
      std::vector<int64_t> taps;
      std::vector<float> residual(static_cast<size_t>(chunk.errors.columns));
      for (int64_t row = first; row < last; ++row) {
        const auto [sample, position, gain] = picks[static_cast<size_t>(row)];
        geometries_[sample].locate(position, taps);
        read_patch(actual_, data_.actual.tensors[sample], taps, chunk.actual[row]);
        read_patch(reference_, data_.reference.tensors[sample], taps, chunk.missing[row]);
        subtract_from(chunk.missing[row], chunk.actual[row], chunk.actual.columns);
        const int64_t outputs = chunk.errors.columns;
        if (!with_residual_) {
          std::fill_n(chunk.errors[row], outputs, 0.0F);
          continue;
        }
        reference_residual_.read(data_.reference_residual.tensors[sample], position, 0, outputs, chunk.errors[row]);
        actual_residual_.read(data_.actual_residual.tensors[sample], position, 0, outputs, residual.data());
        subtract_from(chunk.errors[row], residual.data(), outputs);
      }
    });
  }

 private:
  void read_patch(const ChannelReader& reader, const Tensor& tensor, const std::vector<int64_t>& taps,
                  float* out) const {
    const int64_t runs = sizes_.depthwise() ? 1 : sizes_.groups;
    const int64_t length = sizes_.depthwise() ? sizes_.groups : sizes_.channels;
    for (int64_t run = 0; run < runs; ++run) {
      for (const int64_t position : taps) {
        if (position == PatchGeometry::kPadding) {
          std::fill_n(out, length, 0.0F);
        } else {
          reader.read(tensor, position, run * length, length, out);
        }
        out += length;
      }
    }
  }

  LayerSizes sizes_;
  const LayerData& data_;
  ChannelReader reference_, actual_, reference_residual_, actual_residual_;
  std::vector<PatchGeometry> geometries_;
  bool with_residual_ = false;
};

// Sums over patches. Inputs are taken relative to the first chunk's mean, or the covariance of a channel with a large
// mean would be lost in rounding.
class MomentSums {
 public:
  MomentSums(const Tensor& weights, const LayerSizes& sizes, bool with_covariance, bool with_cross)
      : sizes_(sizes),
        with_covariance_(with_covariance),
        with_cross_(with_cross),
        weights_(weights),
        shift_(1, sizes.groups * sizes.patch()),
        inputs_(shift_),
        missing_(shift_),
        errors_(2, sizes.groups * sizes.outputs) {
    const int64_t patch = sizes.patch();
    if (sizes.taps > 1) {
      weights_ = Tensor(DType::F32, weights.shape());
      const int64_t rows = sizes.depthwise() ? 1 : weights.shape()[0];
      const int64_t channels = sizes.depthwise() ? sizes.groups : sizes.channels;
      for (int64_t row = 0; row < rows; ++row) {
        transpose(weights.data<float>() + row * patch, channels, sizes.taps, sizes.taps,
                  weights_.data<float>() + row * patch, channels);
      }
    }
    if (sizes.depthwise()) {
      tap_products_ = Matrix(patch * (patch + 1), sizes.groups);
      return;
    }
    for (int64_t group = 0; group < sizes.groups; ++group) groups_.push_back(empty_moments());
  }

  void add(Chunk& chunk, std::span<const Pick> picks) {
    for (const Pick& pick : picks) total_weight_ += pick.gain * pick.gain;
    if (count_ == 0) {
      add_rows(chunk.actual, picks, shift_[0]);
      for (float& value : shift_.values) value /= static_cast<float>(total_weight_);
    }
    count_ += chunk.rows;
    for (int64_t row = 0; row < chunk.rows; ++row) subtract_from(chunk.actual[row], shift_[0], shift_.columns);
    add_rows(chunk.actual, picks, inputs_[0]);
    add_rows(chunk.missing, picks, missing_[0]);
    add_rows(chunk.errors, picks, errors_[0]);
    for (Matrix* rows : {&chunk.actual, &chunk.missing, &chunk.errors}) apply_gains(*rows, picks);
    if (sizes_.depthwise()) {
      add_depthwise(chunk);
    } else if (with_covariance_) {
      parallel_for(sizes_.groups, [&](int64_t group) { add_group(chunk, group); });
    }
    const MatrixView errors = chunk.errors.part(0, 0, chunk.rows, chunk.errors.columns);
    if (with_cross_) add_column_products(errors, errors, errors_[1]);
  }

  std::vector<Moments> finish() {
    for (int64_t group = 0; group < sizes_.groups; ++group) {
      if (sizes_.depthwise()) groups_.push_back(depthwise_sums(group));
      if (!centre(group, groups_[static_cast<size_t>(group)])) return {};
    }
    return std::move(groups_);
  }

 private:
  Moments empty_moments() const {
    const int64_t size = with_covariance_ ? sizes_.patch() : 0;
    return {.covariance = {size, size}, .cross = {with_cross_ ? size : 0, sizes_.outputs}};
  }

  int64_t column(int64_t group, int64_t k) const {
    return sizes_.depthwise() ? k * sizes_.groups + group : group * sizes_.patch() + k;
  }

  void add_group(Chunk& chunk, int64_t group) {
    const int64_t patch = sizes_.patch();
    const int64_t outputs = sizes_.outputs;
    Moments& sums = groups_[static_cast<size_t>(group)];
    const MatrixView actual = chunk.actual.part(0, group * patch, chunk.rows, patch);
    matmul(actual.transposed(), actual, sums.covariance[0], patch, {.accumulate = true, .lower_triangle = true});
    if (!with_cross_) return;
    const auto weights = MatrixView::row_major(weights_.data<float>() + group * outputs * patch, outputs, patch);
    matmul(chunk.missing.part(0, group * patch, chunk.rows, patch), weights.transposed(),
           chunk.errors[0] + group * outputs, chunk.errors.columns, {.accumulate = true});
    matmul(actual.transposed(), chunk.errors.part(0, group * outputs, chunk.rows, outputs), sums.cross[0], outputs,
           {.accumulate = true});
  }

  // Row a * (taps + 1) + b of `tap_products_` is for taps a and b, where the tap after the last is the error.
  void add_depthwise(Chunk& chunk) {
    const int64_t taps = sizes_.taps;
    const int64_t groups = sizes_.groups;
    const auto weights = MatrixView::row_major(weights_.data<float>(), taps, groups);
    for (int64_t row = 0; row < chunk.rows; ++row) {
      add_column_products(MatrixView::row_major(chunk.missing[row], taps, groups), weights, chunk.errors[row]);
    }
    const auto tap = [&](int64_t index) { return chunk.actual.part(0, index * groups, chunk.rows, groups); };
    for (int64_t a = 0; a < taps; ++a) {
      for (int64_t b = 0; b <= a; ++b) add_column_products(tap(a), tap(b), tap_products_[a * (taps + 1) + b]);
      add_column_products(tap(a), chunk.errors.part(0, 0, chunk.rows, groups), tap_products_[a * (taps + 1) + taps]);
    }
  }

  Moments depthwise_sums(int64_t group) const {
    const int64_t taps = sizes_.taps;
    Moments sums = empty_moments();
    for (int64_t a = 0; a < taps; ++a) {
      for (int64_t b = 0; b <= a; ++b) sums.covariance[a][b] = tap_products_[a * (taps + 1) + b][group];
      if (with_cross_) sums.cross[a][0] = tap_products_[a * (taps + 1) + taps][group];
    }
    return sums;
  }

  // Turns sums into means and covariances. False if they are not finite.
  bool centre(int64_t group, Moments& moments) const {
    const int64_t patch = sizes_.patch();
    const float share = 1 / static_cast<float>(total_weight_);
    moments.count = count_;
    std::vector<float>& mean = moments.input_mean;
    mean.resize(static_cast<size_t>(patch));
    for (int64_t k = 0; k < patch; ++k) mean[static_cast<size_t>(k)] = inputs_[0][column(group, k)] * share;
    moments.error_mean.assign(errors_[0] + group * sizes_.outputs, errors_[0] + (group + 1) * sizes_.outputs);
    if (sizes_.depthwise()) {
      for (int64_t k = 0; k < patch; ++k) {
        moments.error_mean[0] += weights_.data<float>()[column(group, k)] * missing_[0][column(group, k)];
      }
    } else {
      matmul(MatrixView::row_major(weights_.data<float>() + group * sizes_.outputs * patch, sizes_.outputs, patch),
             MatrixView::row_major(missing_[0] + group * patch, patch, 1), moments.error_mean.data(), 1,
             {.accumulate = true});
    }
    float total = 0;
    const float* squares = errors_[1] + group * sizes_.outputs;
    moments.error_variance.reserve(moments.error_mean.size());
    for (float& value : moments.error_mean) {
      total += value *= share;
      moments.error_variance.push_back(greater(*squares++ * share - value * value, 0));
    }
    for (int64_t k = 0; k < moments.covariance.rows; ++k) {
      const float own = mean[static_cast<size_t>(k)];
      centre_row(moments.covariance[k], k + 1, share, own, mean.data());
      if (with_cross_) centre_row(moments.cross[k], sizes_.outputs, share, own, moments.error_mean.data());
      total += moments.covariance[k][k];
    }
    for (int64_t k = 0; k < patch; ++k) mean[static_cast<size_t>(k)] += shift_[0][column(group, k)];
    return std::isfinite(total);
  }

  static void centre_row(float* row, int64_t count, float share, float own_mean, const float* means) {
    for (int64_t i = 0; i < count; ++i) row[i] = row[i] * share - own_mean * means[i];
  }

  LayerSizes sizes_;
  bool with_covariance_;
  bool with_cross_;
  Tensor weights_;  // with columns in the chunks' order
  int64_t count_ = 0;
  double total_weight_ = 0;
  Matrix shift_, inputs_, missing_;
  Matrix errors_;  // the sum of the residual's part, and of the whole's square
  Matrix tap_products_;
  std::vector<Moments> groups_;
};

}  // namespace

std::vector<Moments> measure_moments(const op::ConvT& conv, const Tensor& weights, const LayerData& data,
                                     const MomentOptions& options) {
  const Shape& shape = weights.shape();
  const LayerSizes sizes{conv.groups, shape[1], dim_product(shape, 2, shape.size()), shape[0] / conv.groups};
  const auto fits = [&](const Tensor& tensor) { return tensor.shape()[1] == sizes.groups * sizes.channels; };
  if (!std::ranges::equal(data.reference.tensors, data.actual.tensors, {}, &Tensor::shape, &Tensor::shape) ||
      !std::ranges::all_of(data.actual.tensors, fits)) {
    return {};
  }
  const Unfolder unfolder(conv, shape, sizes, data);
  std::vector<Pick> picks = pick_positions(unfolder.geometries(), options.rows);
  if (picks.empty()) return {};
  if (conv.form == op::ConvForm::Dense) {
    quieten_loud_tokens(data.reference, picks);
    if (unfolder.with_residual()) quieten_loud_tokens(data.reference_residual, picks);
  }

  const int64_t columns = sizes.groups * sizes.patch();
  const int64_t chunk_rows = std::min(
      std::ssize(picks), sizes.depthwise() ? std::max<int64_t>(kDepthwiseChunkElements / columns, 16) : kChunkRows);
  Chunk chunk{0, {chunk_rows, columns}, {chunk_rows, columns}, {chunk_rows, shape[0]}};
  const bool with_covariance = std::ssize(picks) >= options.least_rows || sizes.depthwise();
  MomentSums sums(weights, sizes, with_covariance, with_covariance && options.with_cross);
  for (int64_t first = 0; first < std::ssize(picks); first += chunk_rows) {
    const std::span part(picks.begin() + first, picks.begin() + std::min(first + chunk_rows, std::ssize(picks)));
    unfolder.unfold(part, chunk);
    sums.add(chunk, part);
  }
  return sums.finish();
}

void borrow_moments(Moments& moments, const Moments& alike, float share) {
  // Neighbouring positions of a map tell much the same.
  constexpr int64_t kPatchesPerFact = 4;
  double own_size = 0;
  double other_size = 1e-30;
  for (int64_t k = 0; k < moments.covariance.rows; ++k) {
    own_size += moments.covariance[k][k];
    other_size += alike.covariance[k][k];
  }
  const auto factor = static_cast<float>(moments.count > 1 ? share * own_size / other_size : 1);
  const auto mix = [&](std::vector<float>& own, const std::vector<float>& other) {
    for (size_t i = 0; i < own.size(); ++i) own[i] = own[i] * (1 - share) + other[i] * factor;
  };
  mix(moments.covariance.values, alike.covariance.values);
  mix(moments.cross.values, alike.cross.values);
  mix(moments.error_variance, alike.error_variance);
  moments.count = std::max(moments.count, alike.count / kPatchesPerFact);
}

}  // namespace bitfold::quantizer
