// Moves what follows a Conv into it, in the order in which it computes: residual, activation, scalar step, late
// residual.
#include <algorithm>

#include "passes/affine.h"
#include "passes/rules.h"

namespace bitfold {
namespace {

// The Conv that alone makes a value for the current node, unless it already ends with a late residual.
Node* open_conv(Rewriter& rewriter, ValueId id) {
  Node* node = rewriter.sole_producer(id);
  const auto* conv = node != nullptr ? node->as<op::ConvT>() : nullptr;
  return conv != nullptr && !conv->late_residual ? node : nullptr;
}

bool ends_with_sum(const op::ConvT& conv) {
  return conv.activation == op::ActivationKind::None && conv.post_scale == 1 && conv.post_shift == 0;
}

bool fuse_activation(Rewriter& rewriter, const Node& node, const Target& target) {
  const op::ActivateT& activate = *node.as<op::ActivateT>();
  Node* layer = open_conv(rewriter, node.input(0));
  if (layer == nullptr || std::ranges::count(target.fused_activations, activate.kind) == 0) return false;
  op::ConvT& conv = *layer->as<op::ConvT>();
  if (!ends_with_sum(conv)) return false;
  if (activate.kind == op::ActivationKind::PRelu) {
    if (rewriter.constant(node.input(1)) == nullptr) return false;
    rewriter.set_input(*layer, kConvSlope, node.inputs[1]);
  }
  conv.activation = activate.kind;
  conv.alpha = activate.alpha;
  conv.beta = activate.beta;
  return rewriter.absorb(*layer, node);
}

bool fuse_scalar_step(Rewriter& rewriter, const Node& node, const ScalarAffine& step) {
  Node* layer = open_conv(rewriter, step.input);
  if (layer == nullptr) return false;
  op::ConvT& conv = *layer->as<op::ConvT>();
  conv.post_scale = static_cast<float>(conv.post_scale * step.scale);
  conv.post_shift = static_cast<float>(conv.post_shift * step.scale + step.shift);
  return rewriter.absorb(*layer, node);
}

// A residual that comes before the activation is preferred, since it leaves room for one to follow.
bool fuse_residual(Rewriter& rewriter, const Node& node) {
  for (const bool late : {false, true}) {
    for (size_t side = 0; side < 2; ++side) {
      const ValueId residual = node.input(1 - side);
      Node* layer = open_conv(rewriter, node.input(side));
      if (layer == nullptr || layer->input(kConvResidual) != kNoValue || residual == kNoValue) continue;
      op::ConvT& conv = *layer->as<op::ConvT>();
      if (ends_with_sum(conv) == late || rewriter.graph[residual].is_constant()) continue;
      if (!rewriter.shapes.same(node.inputs[side], node.outputs[0])) continue;
      conv.late_residual = late;
      rewriter.set_input(*layer, kConvResidual, residual);
      return rewriter.absorb(*layer, node);
    }
  }
  return false;
}

}  // namespace

bool fuse_into_conv(Rewriter& rewriter, Node& node, const Target& target) {
  if (node.as<op::ActivateT>() != nullptr) return fuse_activation(rewriter, node, target);
  if (const auto step = scalar_affine_of(rewriter, node))
    return target.fuses_post_affine && fuse_scalar_step(rewriter, node, *step);
  const auto* binary = node.as<op::BinaryT>();
  return binary != nullptr && binary->kind == op::BinaryKind::Add && target.fuses_residual &&
         fuse_residual(rewriter, node);
}

}  // namespace bitfold
