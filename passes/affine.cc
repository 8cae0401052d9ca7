#include "passes/affine.h"

#include <algorithm>
#include <cmath>

namespace bitfold {
namespace {

std::optional<Affine> batch_norm_affine(const Rewriter& rewriter, const Node& node) {
  std::vector<std::vector<float>> parameters;
  for (size_t i = 1; i <= 4; ++i) {
    const Constant* constant = rewriter.constant(node.input(i));
    if (constant == nullptr) return std::nullopt;
    if (parameters.emplace_back(constant->load().to_floats()).size() != parameters[0].size()) return std::nullopt;
  }
  Affine affine{.input = node.input(0), .axis = 1, .least_rank = 2};
  for (size_t c = 0; c < parameters[0].size(); ++c) {
    const double scale = parameters[0][c] / std::sqrt(double{parameters[3][c]} + node.as<op::BatchNormT>()->epsilon);
    affine.scales.push_back(scale);
    affine.shifts.push_back(parameters[1][c] - parameters[2][c] * scale);
  }
  return affine;
}

std::optional<Affine> arithmetic_affine(const Rewriter& rewriter, const Node& node) {
  using enum op::BinaryKind;
  const op::BinaryKind kind = node.as<op::BinaryT>()->kind;
  const bool constant_first = rewriter.constant(node.input(1)) == nullptr;
  const Constant* constant = rewriter.constant(node.input(constant_first ? 0 : 1));
  const bool is_linear = kind == Add || kind == Sub || kind == Mul || (kind == Div && !constant_first);
  if (!is_linear || constant == nullptr || constant->dtype() != DType::F32) return std::nullopt;
  const Shape& shape = constant->shape();
  const auto long_axis = std::ranges::find(shape, constant->size());
  if (long_axis == shape.end() && !shape.empty()) return std::nullopt;

  Affine affine{
      .input = node.input(constant_first ? 1 : 0), .axis = long_axis - shape.end(), .least_rank = shape.size()};
  const bool negates = kind == Sub && constant_first;
  for (const double value : constant->load().to_floats()) {
    affine.scales.push_back(kind == Mul ? value : kind == Div ? 1 / value : negates ? -1 : 1);
    affine.shifts.push_back(kind == Add || negates ? value : kind == Sub ? -value : 0);
  }
  return affine;
}

}  // namespace

bool Affine::scales_input() const { return std::ranges::count(scales, 1.0) < std::ssize(scales); }
bool Affine::shifts_input() const { return std::ranges::count(shifts, 0.0) < std::ssize(shifts); }

bool Affine::fits(size_t rank, size_t channel_axis, int64_t channels) const {
  if (least_rank > rank) return false;
  return scales.size() == 1 || (std::ssize(scales) == channels && resolve_axis(axis, rank) == channel_axis);
}

std::optional<Affine> affine_of(const Rewriter& rewriter, const Node& node) {
  std::optional<Affine> affine;
  if (node.as<op::BatchNormT>() != nullptr) affine = batch_norm_affine(rewriter, node);
  if (node.as<op::BinaryT>() != nullptr) affine = arithmetic_affine(rewriter, node);
  if (!affine || affine->input == kNoValue || affine->scales.empty()) return std::nullopt;
  const auto is_finite = [](double value) { return std::isfinite(static_cast<float>(value)); };
  const bool finite = std::ranges::all_of(affine->scales, is_finite) && std::ranges::all_of(affine->shifts, is_finite);
  return finite && rewriter.graph[affine->input].dtype == DType::F32 ? affine : std::nullopt;
}

std::optional<ScalarAffine> scalar_affine_of(const Rewriter& rewriter, const Node& node) {
  if (node.as<op::BinaryT>() == nullptr) return std::nullopt;
  if (!rewriter.scalar(node.input(0), node.input(1)) && !rewriter.scalar(node.input(1), node.input(0)))
    return std::nullopt;
  const auto affine = affine_of(rewriter, node);
  if (!affine || !affine->fits(rewriter.shapes.rank(affine->input).value_or(0), 0, 1)) return std::nullopt;
  return ScalarAffine{affine->input, affine->scales[0], affine->shifts[0]};
}

ScalarAffine peel(Rewriter& rewriter, ScalarAffine outer) {
  constexpr int kMostSteps = 4;
  for (int steps = 0; steps < kMostSteps; ++steps) {
    const Node* node = rewriter.sole_producer(outer.input);
    const auto inner = node != nullptr ? scalar_affine_of(rewriter, *node) : std::nullopt;
    if (!inner) break;
    outer = {inner->input, outer.scale * inner->scale, outer.scale * inner->shift + outer.shift};
  }
  return outer;
}

}  // namespace bitfold
