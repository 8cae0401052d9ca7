#include "runtime_min/conv/epilogue.h"

#include <array>
#include <numeric>

namespace bitfold {
namespace {

constexpr std::array<float, kWidestPanel> kZeros{};
constexpr std::array<float, kWidestPanel> kOnes = [] {
  std::array<float, kWidestPanel> ones{};
  ones.fill(1);
  return ones;
}();

const float* scales_of(const Panels& panels, int64_t panel, const ColumnTerms& terms) {
  if (!panels.integer()) return kOnes.data();
  return &(terms.scales.empty() ? panels.scales : terms.scales)[panel * std::ssize(panels.block_steps) * panels.width];
}

template <class Entry>
std::vector<float> by_channel(int64_t channels, const Entry& entry) {
  std::vector<float> values(static_cast<size_t>(channels + kWidestPanel));
  for (int64_t channel = 0; channel < channels; ++channel) values[channel] = entry(channel);
  return values;
}

const int64_t* scratch_row_offsets(int64_t width) {
  static const auto tables = [] {
    std::array<std::array<int64_t, kMostJobRows>, kWidestPanel / 8 + 1> all{};
    for (size_t eighths = 0; eighths < all.size(); ++eighths) {
      for (int64_t row = 0; row < kMostJobRows; ++row) all[eighths][row] = row * 8 * static_cast<int64_t>(eighths);
    }
    return all;
  }();
  return tables[width / 8].data();
}

}  // namespace

Epilogue::Epilogue(const op::ConvT& conv, const Settings& settings)
    : activation_{conv.activation, conv.alpha, conv.beta},
      late_residual_(conv.late_residual && settings.has_residual),
      output_is_codes_(settings.output != nullptr),
      rescales_(output_is_codes_ || late_residual_ || conv.post_scale != 1 || conv.post_shift != 0) {
  using Kind = op::ActivationKind;
  if (conv.activation == Kind::Relu) clamp_.min = 0;
  if (conv.activation == Kind::Clip) clamp_ = {conv.alpha, conv.beta};
  only_clamps_ = (conv.activation == Kind::None || conv.activation == Kind::Relu || conv.activation == Kind::Clip) &&
                 !settings.has_residual && conv.post_scale == 1 && conv.post_shift == 0;

  const int64_t channels = settings.channels;
  const Quantization* output = settings.output;
  bias_ = by_channel(channels, [&](int64_t c) { return settings.bias.empty() ? 0 : settings.bias[c]; });
  late_factors_ = by_channel(channels, [&](int64_t c) { return output != nullptr ? 1 / output->scale(c) : 1; });
  factors_ = by_channel(channels, [&](int64_t c) { return conv.post_scale * late_factors_[c]; });
  shifts_ = by_channel(channels, [&](int64_t c) {
    return conv.post_shift * late_factors_[c] + (output != nullptr ? static_cast<float>(output->zero_point(c)) : 0);
  });
  if (const std::vector<float>& slopes = settings.channel_slopes; !slopes.empty()) {
    slopes_ = by_channel(channels, [&](int64_t c) { return slopes[c % std::ssize(slopes)]; });
  }
  if (const Quantization* residual = settings.residual) {
    residual_scales_ = by_channel(channels, [&](int64_t c) { return residual->scale(c); });
    residual_shifts_ = by_channel(channels, [&](int64_t c) { return -residual->scale(c) * residual->zero_point(c); });
  }
}

ColumnTerms Epilogue::terms(const Panels& panels, DynamicGrid grid) const {
  ColumnTerms terms{.scales = panels.integer() ? panels.scales : std::vector<float>(),
                    .addends = std::vector<float>(static_cast<size_t>(panels.count() * panels.width)),
                    .offset_scale = grid.scale};
  for (float& scale : terms.scales) scale *= grid.scale;
  for (int64_t panel = 0; panel < panels.count(); ++panel) {
    const float* bias = &bias_[panels.first_column(panel)];
    const int64_t first = panel * panels.width;
    for (int64_t column = 0, columns = panels.columns(panel); column < columns; ++column) {
      const float excess = panels.integer() ? panels.zero_point_sums[first + column] * grid.zero_point * grid.scale : 0;
      terms.addends[first + column] = bias[column] - excess;
    }
  }
  if (!scaling_gives_codes(panels, terms)) return terms;

  terms.gives_codes = true;
  const int64_t blocks = std::ssize(panels.block_steps);
  for (int64_t panel = 0; panel < panels.count(); ++panel) {
    for (int64_t column = 0; column < panels.columns(panel); ++column) {
      const int64_t channel = panels.first_column(panel) + column;
      float& addend = terms.addends[panel * panels.width + column];
      addend = addend * factors_[channel] + shifts_[channel];
      for (int64_t block = 0; block < blocks; ++block) {
        terms.scales[(panel * blocks + block) * panels.width + column] *= factors_[channel];
      }
    }
  }
  return terms;
}

ColumnTerms Epilogue::terms_by_row(const Panels& panels) {
  return {.addends = std::vector<float>(static_cast<size_t>(panels.count() * panels.width))};
}

// Scaling alone gives codes if saturation does the clamp's work, and no result can pass 32 bits.
bool Epilogue::scaling_gives_codes(const Panels& panels, const ColumnTerms& terms) const {
  if (!only_clamps_ || !output_is_codes_ || !panels.integer() || !panels.offsets.empty()) return false;
  constexpr float kLargestProduct = 255 * 128;
  constexpr float kLargestResult = 2e9F;
  const int64_t blocks = std::ssize(panels.block_steps);
  for (int64_t panel = 0; panel < panels.count(); ++panel) {
    for (int64_t column = 0; column < panels.columns(panel); ++column) {
      const float factor = factors_[panels.first_column(panel) + column];
      const float shift = shifts_[panels.first_column(panel) + column];
      float bound = std::abs(terms.addends[panel * panels.width + column]);
      for (int64_t block = 0; block < blocks; ++block) {
        bound += std::abs(terms.scales[(panel * blocks + block) * panels.width + column]) * kLargestProduct *
                 static_cast<float>(panels.block_steps[block] * panels.step_depth);
      }
      const bool saturates = clamp_.min * factor + shift < 0.5F && clamp_.max * factor + shift > 254.5F;
      if (!saturates || !(bound * factor < kLargestResult)) return false;
    }
  }
  return true;
}

FinishJob Epilogue::finish_job(const Panels& panels, int64_t panel, const ColumnTerms& terms,
                               const LayerTensors& tensors, int64_t first_row) const {
  const int64_t column = panels.first_column(panel);
  FinishJob job{.columns = panels.columns(panel),
                .scales = scales_of(panels, panel, terms),
                .addends = &terms.addends[panel * panels.width]};
  if (tensors.row_scales != nullptr) {
    job.row_scales = tensors.row_scales + first_row;
    job.row_zero_points = tensors.row_zero_points + first_row;
    job.weight_sums = &panels.zero_point_sums[panel * panels.width];
    job.bias = &bias_[column];
  }
  if (tensors.residual_is_codes) {
    job.residual = static_cast<const uint8_t*>(tensors.residual) + column;
    job.residual_scales = &residual_scales_[column];
    job.residual_shifts = &residual_shifts_[column];
  } else if (tensors.residual != nullptr) {
    job.residual = static_cast<const float*>(tensors.residual) + column;
  }
  if (late_residual_) job.late_factors = &late_factors_[column];
  if (!terms.gives_codes) job.activation = activation_;
  if (activation_.kind == op::ActivationKind::PRelu) {
    job.slopes_by_element = tensors.element_slopes != nullptr;
    job.slopes = (job.slopes_by_element ? tensors.element_slopes : slopes_.data()) + column;
  }
  if (rescales_ && !terms.gives_codes) {
    job.factors = &factors_[column];
    job.shifts = &shifts_[column];
  }
  if (output_is_codes_) {
    job.codes = static_cast<uint8_t*>(tensors.output) + column;
  } else {
    job.floats = static_cast<float*>(tensors.output) + column;
  }
  return job;
}

void Epilogue::run(const Panels& panels, int64_t panel, const ColumnTerms& terms, TileJob job,
                   const LayerTensors& tensors, int64_t first_row, const float* code_sums) const {
  auto* sums = reinterpret_cast<float*>(thread_scratch(ScratchUse::Sums, kMostJobRows * kWidestPanel * kStepBytes));
  const StoredSums float_sums{reinterpret_cast<std::byte*>(sums), false, job.rows, job.output_offsets};
  if (panels.weight_only() && job.rows == 1) {
    multiply_row(panels.code_panel(panel), job.input + job.row_offsets[0], job.step_offsets, sums);
    return finish_sums(finish_job(panels, panel, terms, tensors), float_sums);
  }

  const auto all_steps = static_cast<int32_t>(panels.steps);
  panels.load(panel, job);
  job.blocks = panels.integer() ? std::ssize(panels.block_steps) : 1;
  job.block_steps = panels.integer() ? panels.block_steps.data() : &all_steps;
  job.scales = scales_of(panels, panel, terms);
  job.addend = &terms.addends[panel * panels.width];
  if (!panels.integer() && only_clamps_ && !output_is_codes_) {
    job.results = static_cast<float*>(tensors.output) + panels.first_column(panel);
    job.clamp = clamp_;
    return multiply_tiles(job);
  }

  FinishJob rest = finish_job(panels, panel, terms, tensors, first_row);
  if (job.blocks == 1 && code_sums == nullptr) {
    job.sums = float_sums.sums;
    job.finish = &rest;
    return multiply_tiles(job);
  }
  // Blocks and offsets are scaled and added up by the multiply kernel.
  if (code_sums != nullptr) {
    const float* offsets = &panels.offsets[panel * job.blocks * panels.width];
    offset_terms({code_sums, job.rows, job.blocks, offsets, terms.offset_scale, job.addend}, sums);
    job.addend = sums;
    job.addend_stride = panels.width;
  }
  job.results = sums;
  job.output_offsets = scratch_row_offsets(panels.width);
  job.columns = panels.width;
  multiply_tiles(job);
  rest.scales = kOnes.data();
  rest.addends = kZeros.data();
  finish_sums(rest, float_sums);
}

}  // namespace bitfold
