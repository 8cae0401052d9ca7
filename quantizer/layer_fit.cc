#include "quantizer/layer_fit.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "encoder/idst.h"
#include "quantizer/rounding.h"
#include "quantizer/simd.h"
#include "runtime_min/threads.h"

namespace bitfold::quantizer {
namespace {

// Output channels per panel. Matrix products want wide ones; without them a panel should stay in cache.
constexpr int64_t kFittedPanelWidth = 192;
constexpr int64_t kPlainPanelWidth = 32;

// The covariance's diagonal is raised by a share of its mean, and by more when there were few patches per input.
constexpr float kDamping = 0.003F;
constexpr float kScarceDamping = 1.0F;
constexpr float kScarceOwnDamping = 3.0F;
// A channel that never varied may still do so by this share of its square.
constexpr float kMeanDamping = 0.0001F;

// Chance alone makes the patches seem to explain some of the error, and a fit to that would add error of a harmful
// kind: the same at every position. So only what exceeds this many times the chance level is believed.
constexpr float kRefitChance = 1.5F;
constexpr float kBiasChance = 2;
constexpr float kLargestGain = 1.25F;

// Compensation spreads the weights, so the best span is often wider than the best one for nearest codes.
constexpr std::array<float, 8> kStretches = {1.0F, 1.08F, 1.16F, 0.93F, 1.04F, 1.25F, 1.12F, 0.97F};

// One group's moments in the panels' terms: rows in the weights' order, and inputs in units of their scales.
struct GroupModel {
  std::vector<int64_t> patch_index;  // by panel row
  std::vector<float> input_scales;   // by panel row
  Curvature curvature;
};

float believed_share(float seen, float chance) { return seen > chance ? 1 - chance / seen : 0; }

std::vector<float> damped_diagonal(const Moments& moments, const GroupModel& model, float& least) {
  const size_t size = model.patch_index.size();
  std::vector<float> variances(size);
  std::vector<float> diagonal(size);
  for (size_t row = 0; row < size; ++row) {
    const int64_t k = model.patch_index[row];
    const float inverse = 1 / model.input_scales[row];
    const float mean = moments.input_mean[static_cast<size_t>(k)] * inverse;
    variances[row] = std::max(moments.covariance[k][k], 0.0F) * inverse * inverse;
    diagonal[row] = kMeanDamping * mean * mean;
  }
  const float scarcity = static_cast<float>(size) / static_cast<float>(moments.count);
  const float mean_variance = std::accumulate(variances.begin(), variances.end(), 0.0F) / static_cast<float>(size);
  least = std::max(mean_variance * (kDamping + kScarceDamping * scarcity), 1e-20F);
  for (size_t row = 0; row < size; ++row) diagonal[row] += least + variances[row] * (1 + kScarceOwnDamping * scarcity);
  return diagonal;
}

Curvature curvature_of(Moments& moments, const GroupModel& model, bool keep_hessian) {
  float least = 0;
  Curvature curvature{.diagonal = damped_diagonal(moments, model, least)};
  const int64_t size = moments.covariance.rows;
  std::vector<int64_t>& order = curvature.order;
  order.resize(static_cast<size_t>(size));
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {},
                    [&](int64_t row) { return std::pair(curvature.diagonal[static_cast<size_t>(row)], row); });

  std::vector<int64_t> sources;
  std::vector<float> inverses;
  sources.reserve(order.size());
  inverses.reserve(order.size());
  for (const int64_t row : order) {
    sources.push_back(model.patch_index[static_cast<size_t>(row)]);
    inverses.push_back(1 / model.input_scales[static_cast<size_t>(row)]);
  }
  Matrix covariance = std::move(moments.covariance);
  mirror_lower_triangle(covariance);
  std::vector<float> variances(order.size());
  Matrix& hessian = curvature.factor = Matrix(size, size);
  for (size_t i = 0; i < order.size(); ++i) {
    const float* from = covariance[sources[i]];
    float* to = hessian[static_cast<int64_t>(i)];
    for (size_t j = keep_hessian ? 0 : i; j < order.size(); ++j) to[j] = from[sources[j]] * inverses[i] * inverses[j];
    variances[i] = to[i];
    to[i] = curvature.diagonal[static_cast<size_t>(order[i])];
  }
  covariance = {};
  if (keep_hessian) curvature.hessian = hessian;
  factorize(curvature.factor, least / 2);
  for (size_t i = 0; i < order.size(); ++i) {
    const float pivot = hessian[static_cast<int64_t>(i)][i];
    const float damping = curvature.diagonal[static_cast<size_t>(order[i])] - variances[i];
    curvature.freedom += std::max(1 - damping / (pivot * pivot), 0.0F);
  }
  return curvature;
}

class LayerFitter {
 public:
  explicit LayerFitter(LayerProblem problem)
      : problem_(std::move(problem)),
        format_(problem_.format),
        grid_{.shape = problem_.weights.shape(), .bits = format_.bits, .half_scales = format_.half_scales},
        codes_(DType::I8, grid_.shape),
        size_(grid_.row_size()) {
    grid_.block = format_.block < grid_.channels() ? format_.block : 0;
    grid_.scales.resize(static_cast<size_t>(grid_.rows() * grid_.blocks()));
    if (!format_.symmetric) grid_.offsets.resize(grid_.scales.size());
    if (fitted()) bias_change_.resize(static_cast<size_t>(grid_.rows()));
  }

  FittedLayer fit() {
    const int64_t groups = fitted() || !problem_.input_scales.empty() ? problem_.groups : 1;
    const int64_t outputs = grid_.rows() / groups;
    const int64_t panels = ceil_div(outputs, compensates() ? kFittedPanelWidth : kPlainPanelWidth);
    const int64_t width = round_up(ceil_div(outputs, panels), kPlainPanelWidth);
    parallel_for(groups, [&](int64_t group) {
      const GroupModel model = model_of(group);
      parallel_for(ceil_div(outputs, width), [&](int64_t panel) {
        fit_panel(model, group, panel * width, group * outputs + panel * width,
                  std::min(width, outputs - panel * width));
      });
    });
    problem_ = {};
    return {pack_weights(std::move(grid_), codes_.values<int8_t>()), std::move(bias_change_)};
  }

 private:
  bool fitted() const { return !problem_.moments.empty(); }

  bool compensates() const { return fitted() && problem_.moments[0].covariance.rows > 0; }

  GroupModel model_of(int64_t group) {
    GroupModel model{std::vector<int64_t>(static_cast<size_t>(size_)),
                     std::vector<float>(static_cast<size_t>(size_), 1)};
    const int64_t channels = grid_.channels();
    for (int64_t row = 0; row < size_; ++row) {
      const int64_t channel = row / format_.taps;
      model.patch_index[static_cast<size_t>(row)] = row % format_.taps * channels + channel;
      if (problem_.input_scales.empty()) continue;
      model.input_scales[static_cast<size_t>(row)] =
          problem_.input_scales[static_cast<size_t>(group * channels + channel)];
    }
    if (compensates()) {
      model.curvature = curvature_of(problem_.moments[static_cast<size_t>(group)], model, sweeps() > 0);
    }
    return model;
  }

  int sweeps() const { return format_.lane_channels == 0 ? problem_.search.sweeps : 0; }

  // `first` counts within the group, and `output` within the layer.
  void fit_panel(const GroupModel& model, int64_t group, int64_t first, int64_t output, int64_t width) {
    Matrix panel(size_, width);
    transpose(problem_.weights.data<float>() + output * size_, width, size_, size_, panel[0], width);
    for (int64_t row = 0; row < size_ && !problem_.input_scales.empty(); ++row) {
      const float scale = model.input_scales[static_cast<size_t>(row)];
      std::transform(panel[row], panel[row] + width, panel[row], [&](float weight) { return weight * scale; });
    }
    const Moments* moments = fitted() ? &problem_.moments[static_cast<size_t>(group)] : nullptr;
    const Rounding rounding =
        compensates() ? best_rounding(refit(panel, model, *moments, first), model, output)
                      : round_to_nearest(panel, grid_of(spans_of(panel, model, output), 1, output), format_);
    if (fitted()) correct_bias(panel, rounding, model, *moments, first, bias_change_.data() + output);
    store(rounding, output);
  }

  // The weights that best give the float model's output from the quantized model's input.
  static Matrix refit(Matrix panel, const GroupModel& model, const Moments& moments, int64_t first) {
    if (moments.cross.rows == 0) return panel;
    const std::vector<int64_t>& order = model.curvature.order;
    Matrix change(panel.rows, panel.columns);
    for (int64_t k = 0; k < panel.rows; ++k) {
      const auto row = static_cast<size_t>(order[static_cast<size_t>(k)]);
      const float* cross = moments.cross[model.patch_index[row]] + first;
      const float inverse = 1 / model.input_scales[row];
      std::transform(cross, cross + panel.columns, change[k], [&](float value) { return value * inverse; });
    }
    const Matrix cross = change;
    solve(model.curvature.factor, change);
    const auto width = static_cast<size_t>(panel.columns);
    std::vector<float> explained(width);
    for (int64_t k = 0; k < panel.rows; ++k) {
      for (size_t i = 0; i < width; ++i) explained[i] += cross[k][i] * change[k][i];
    }
    const float chance = kRefitChance * model.curvature.freedom / static_cast<float>(moments.count);
    const float* errors = moments.error_variance.data() + first;
    std::vector<float> shares(width);
    for (size_t i = 0; i < width; ++i) shares[i] = believed_share(explained[i], chance * errors[i]);
    Matrix& fitted = change;
    for (int64_t k = 0; k < panel.rows; ++k) {
      const float* row = panel[order[static_cast<size_t>(k)]];
      for (size_t i = 0; i < width; ++i) fitted[k][i] = row[i] + shares[i] * change[k][i];
    }
    // Least squares shrinks an output by the share of it that noise hides. Layer after layer, that would sink rare
    // features below their ReLU, so each output is scaled back up.
    const std::vector<float> variances = quadratic_forms(model.curvature.factor, fitted);
    std::vector<float> gains(width, 1);
    for (size_t i = 0; i < width; ++i) {
      const float hidden = shares[i] * (errors[i] - shares[i] * explained[i]);
      if (hidden > 0 && variances[i] > 0) gains[i] = std::min(1 + hidden / variances[i], kLargestGain);
    }
    for (int64_t k = 0; k < panel.rows; ++k) {
      float* row = panel[order[static_cast<size_t>(k)]];
      for (size_t i = 0; i < width; ++i) row[i] = fitted[k][i] * gains[i];
    }
    return panel;
  }

  Spans spans_of(const Matrix& panel, const GroupModel& model, int64_t output) const {
    const std::vector<Range>& trained = problem_.trained_ranges;
    if (trained.empty()) {
      Spans spans = full_spans(panel, format_);
      clip_spans(panel, model.curvature.diagonal, format_, problem_.search.clipping_tries, spans);
      return spans;
    }
    Matrix ends(2, panel.columns);
    for (int64_t i = 0; i < panel.columns; ++i) {
      const Range range = trained[trained.size() > 1 ? static_cast<size_t>(output + i) : 0];
      ends[0][i] = range.min;
      ends[1][i] = range.max;
    }
    return full_spans(ends, format_);
  }

  Grid grid_of(const Spans& spans, float stretch, int64_t output) const {
    const std::span<const float> least = problem_.least_scales;
    return make_grid(
        spans, format_, stretch,
        least.empty() ? least : least.subspan(static_cast<size_t>(output), static_cast<size_t>(spans.low.columns)));
  }

  Rounding best_rounding(const Matrix& panel, const GroupModel& model, int64_t output) const {
    const Spans spans = spans_of(panel, model, output);
    const auto round_on = [&](int index) {
      return round_with_compensation(panel, grid_of(spans, kStretches[static_cast<size_t>(index)], output), format_,
                                     model.curvature);
    };
    Rounding best = round_on(0);
    for (int index = 1; index < problem_.search.grids; ++index) keep_better(best, round_on(index));
    for (int sweep = 0; sweep < sweeps(); ++sweep) descend(panel, format_, model.curvature, best);
    return best;
  }

  // Makes the mean output equal the float model's.
  void correct_bias(const Matrix& panel, const Rounding& rounding, const GroupModel& model, const Moments& moments,
                    int64_t first, float* change) const {
    for (int64_t i = 0; i < panel.columns; ++i) {
      const auto index = static_cast<size_t>(first + i);
      const float mean = moments.error_mean[index];
      const float chance = kBiasChance * moments.error_variance[index] / static_cast<float>(moments.count);
      change[i] = mean * believed_share(mean * mean, chance);
    }
    for (int64_t row = 0; row < size_; ++row) {
      const auto index = static_cast<size_t>(row);
      const float mean = moments.input_mean[static_cast<size_t>(model.patch_index[index])] / model.input_scales[index];
      const float* scales = rounding.grid.scales[row / format_.block_rows(size_)];
      const float* offsets = rounding.grid.offsets[row / format_.block_rows(size_)];
      const float* codes = rounding.codes[row];
      const float* weights = panel[row];
      for (int64_t i = 0; i < panel.columns; ++i) change[i] += (weights[i] - codes[i] * scales[i] - offsets[i]) * mean;
    }
  }

  void store(const Rounding& rounding, int64_t output) {
    const int64_t width = rounding.codes.columns;
    const int64_t blocks = grid_.blocks();
    transpose(rounding.codes[0], size_, width, width, codes_.data<int8_t>() + output * size_, size_);
    transpose(rounding.grid.scales[0], blocks, width, width, grid_.scales.data() + output * blocks, blocks);
    if (format_.symmetric) return;
    transpose(rounding.grid.offsets[0], blocks, width, width, grid_.offsets.data() + output * blocks, blocks);
  }

  LayerProblem problem_;
  WeightFormat format_;
  WeightGrid grid_;
  Tensor codes_;
  int64_t size_;
  std::vector<float> bias_change_;
};

}  // namespace

FittedLayer fit_layer(LayerProblem problem) { return LayerFitter(std::move(problem)).fit(); }

}  // namespace bitfold::quantizer
