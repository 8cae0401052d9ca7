#include "runtime_min/conv/layer.h"

#include <mutex>
#include <numeric>

#include "graph/error.h"
#include "runtime_min/kernels/convert.h"
#include "runtime_min/threads.h"

namespace bitfold {
namespace {

constexpr int64_t kMostPhases = 4096;

Range parallel_range(const float* values, int64_t count) {
  std::mutex mutex;
  Range whole;
  parallel_ranges(ceil_div(count, kMostLanes), 2, [&](int64_t first, int64_t last) {
    const Range part =
        range_with_zero(values + first * kMostLanes, std::min(last * kMostLanes, count) - first * kMostLanes);
    const std::lock_guard lock(mutex);
    whole = std::isnan(part.min) ? part : Range{std::min(whole.min, part.min), std::max(whole.max, part.max)};
  });
  return whole;
}

template <class Kind>
SweepRun sweep_run(const Sweep& sweep) {
  return std::bind_front(&Kind::run, Kind(sweep));
}

}  // namespace

Layer::Layer(const op::ConvT& conv, const LayerGeometry& geometry, WeightSource weights, const Quantization* input,
             const Epilogue::Settings& epilogue)
    : form_(conv.form),
      input_channels_(weights.shape()[1] * conv.groups),
      output_channels_(weights.shape()[0]),
      depthwise_(conv.groups > 1 && conv.groups == input_channels_ && conv.groups == output_channels_),
      // Quantizing a depthwise layer's input would take longer than the layer does in float.
      dynamic_(conv.arithmetic == op::Arithmetic::Hybrid && !depthwise_),
      epilogue_(conv, epilogue),
      padding_(Tensor::zeros(DType::F32, {input_channels_})) {
  weights.groups = conv.groups;
  if (dynamic_) weights.zero_points.assign(static_cast<size_t>(input_channels_), 1);
  DynamicGrid grid;
  if (input != nullptr) {
    for (int64_t channel = 0; channel < input_channels_; ++channel)
      weights.zero_points.push_back(input->zero_point(channel));
    std::ranges::copy(weights.zero_points, padding_.data<uint8_t>());
    grid = {input->per_channel() ? 1 : input->scale(), 1};
  }
  require(form_ != op::ConvForm::Transposed || geometry.y.stride * geometry.x.stride <= kMostPhases,
          "strides of {} by {} are past the limit of {} in all", geometry.y.stride, geometry.x.stride, kMostPhases);

  const int64_t taps_per_step = weights.integer() && geometry.x.dilation == 1 ? depthwise_depth() : 1;
  for (const AxisPhase& y : phases_of(geometry.y)) {
    for (const AxisPhase& x : phases_of(geometry.x)) {
      weights.taps.clear();
      for (const int64_t row : y.taps) {
        for (const int64_t column : x.taps) weights.taps.push_back(row * geometry.x.kernel + column);
      }
      weights.window_width = std::ssize(x.taps);
      Panels panels = depthwise_ ? pack_depthwise_panels(weights, taps_per_step) : pack_panels(weights);
      if (geometry.winograd_side > 0) WinogradSweep::transform(geometry.winograd_side, panels);
      ColumnTerms terms = dynamic_ ? Epilogue::terms_by_row(panels) : epilogue_.terms(panels, grid);
      phases_.push_back({y, x, std::move(panels), std::move(terms)});
    }
  }
}

std::vector<Layer::AxisPhase> Layer::phases_of(const WindowAxis& axis) const {
  if (form_ != op::ConvForm::Transposed) {
    AxisPhase all{.taps = std::vector<int64_t>(static_cast<size_t>(axis.kernel))};
    std::iota(all.taps.begin(), all.taps.end(), 0);
    return {all};
  }
  std::vector<AxisPhase> phases(static_cast<size_t>(axis.stride));
  for (int64_t residue = 0; residue < axis.stride; ++residue) phases[residue].residue = residue;
  for (int64_t tap = axis.kernel - 1; tap >= 0; --tap) phases[tap * axis.dilation % axis.stride].taps.push_back(tap);
  return phases;
}

SweepAxis Layer::sweep_of(const WindowAxis& axis, const AxisPhase& phase) const {
  SweepAxis sweep{axis.input, axis.output, axis.kernel, axis.stride, axis.dilation, -axis.pad_before, axis.output};
  if (form_ != op::ConvForm::Transposed) return sweep;
  // Output o takes input (o + pad - tap * dilation) / stride from each tap for which that is whole.
  sweep.kernel = std::ssize(phase.taps);
  sweep.stride = 1;
  sweep.dilation = axis.dilation / std::gcd(axis.dilation, axis.stride);
  sweep.output_step = axis.stride;
  sweep.first_output = ((phase.residue - axis.pad_before) % axis.stride + axis.stride) % axis.stride;
  sweep.count = ceil_div(axis.output - sweep.first_output, axis.stride);
  sweep.origin =
      phase.taps.empty() ? 0 : (sweep.first_output + axis.pad_before - phase.taps[0] * axis.dilation) / axis.stride;
  return sweep;
}

Layer::Run Layer::plan(const LayerGeometry& geometry) const {
  std::vector<PlannedPhase> planned;
  for (const Phase& phase : phases_) {
    const Sweep sweep{sweep_of(geometry.y, phase.y),
                      sweep_of(geometry.x, phase.x),
                      input_channels_,
                      output_channels_,
                      &phase.panels,
                      &epilogue_};
    if (sweep.y.count <= 0 || sweep.x.count <= 0) continue;
    const auto run_of = depthwise_                       ? sweep_run<DepthwiseSweep>
                        : phase.panels.winograd_side > 0 ? sweep_run<WinogradSweep>
                                                         : sweep_run<DenseSweep>;
    planned.push_back({&phase, run_of(sweep)});
  }
  return [this, geometry, planned](const void* input, uint8_t* scratch, const LayerTensors& tensors) {
    if (planned.empty()) return;
    if (dynamic_ && form_ == op::ConvForm::Dense) {
      return run_by_row(planned[0], geometry.x.input, static_cast<const float*>(input), scratch, tensors);
    }
    if (dynamic_) return run_by_sample(planned, geometry, static_cast<const float*>(input), scratch, tensors);
    const SweepInput all{static_cast<const std::byte*>(input), padding_.data<std::byte>(), 0, geometry.samples};
    for (const PlannedPhase& each : planned) each.run(all, each.phase->terms, tensors);
  };
}

void Layer::run_by_sample(const std::vector<PlannedPhase>& phases, const LayerGeometry& geometry, const float* input,
                          uint8_t* codes, const LayerTensors& tensors) const {
  const int64_t size = geometry.y.input * geometry.x.input * input_channels_;
  for (int64_t sample = 0; sample < geometry.samples; ++sample) {
    const float* image = input + sample * size;
    const DynamicGrid grid = DynamicGrid::covering(parallel_range(image, size));
    parallel_ranges(ceil_div(size, kMostLanes), 2, [&](int64_t first, int64_t last) {
      const int64_t at = first * kMostLanes;
      quantize_span(image + at, std::min(last * kMostLanes, size) - at, grid.scale, grid.zero_point,
                    codes + sample * size + at);
    });
    const std::vector<std::byte> padding(static_cast<size_t>(input_channels_) + kTensorSlack,
                                         static_cast<std::byte>(static_cast<uint8_t>(grid.zero_point)));
    const SweepInput one{reinterpret_cast<const std::byte*>(codes), padding.data(), sample, 1};
    for (const PlannedPhase& each : phases) each.run(one, epilogue_.terms(each.phase->panels, grid), tensors);
  }
}

void Layer::run_by_row(const PlannedPhase& phase, int64_t rows, const float* input, uint8_t* codes,
                       LayerTensors tensors) const {
  std::vector<float> scales(static_cast<size_t>(rows));
  std::vector<float> zero_points(static_cast<size_t>(rows));
  parallel_ranges(rows, input_channels_ / 4 + 8, [&](int64_t first, int64_t last) {
    for (int64_t row = first; row < last; ++row) {
      const float* values = input + row * input_channels_;
      const DynamicGrid grid = DynamicGrid::covering(range_with_zero(values, input_channels_));
      quantize_span(values, input_channels_, grid.scale, grid.zero_point, codes + row * input_channels_);
      scales[row] = grid.scale;
      zero_points[row] = grid.zero_point;
    }
  });
  tensors.row_scales = scales.data();
  tensors.row_zero_points = zero_points.data();
  phase.run({.images = reinterpret_cast<const std::byte*>(codes)}, phase.phase->terms, tensors);
}

}  // namespace bitfold
