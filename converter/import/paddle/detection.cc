// Paddle's box decoders and non-maximum suppression.
#include <algorithm>
#include <cmath>
#include <limits>

#include "converter/import/compose.h"
#include "converter/import/paddle/operators.h"

namespace bitfold::paddle {
namespace {

// The width and height of an NCHW tensor, as floats.
ValueId width_and_height(Builder& b, ValueId x) {
  return b.cast(b.gather(b.shape_of(x), b.ints({3, 2}), 0), DType::F32);
}

// Each cell's column and row, as [height, width, 2].
ValueId cell_positions(Builder& b, ValueId size) {
  const auto counted = [&](int64_t axis) {
    return b.add(op::RangeT{}, {b.scalar(0), b.gather(size, b.integer(axis), 0), b.scalar(1)});
  };
  return b.plus(b.times(b.reshape_to(counted(0), {-1, 1}), b.floats({1, 0})),
                b.times(b.reshape_to(counted(1), {-1, 1, 1}), b.floats({0, 1})));
}

ValueId pairs_of(Builder& b, const std::vector<float>& values, Shape shape) {
  require(!values.empty() && values.size() % 2 == 0, "{} sizes are not pairs of width and height", values.size());
  shape.front() = std::ssize(values) / 2;
  return b.constant(Tensor::of(std::move(shape), values));
}

// Each anchor's channels are x, y, width, height, confidence and class scores. With `iou_aware`, one more channel per
// anchor comes before them all.
Lowered yolo_box(const ForeignLayer& l) {
  Builder& b = l.b;
  const auto sigmoid = [&](ValueId id) { return b.activate(op::ActivationKind::Sigmoid, id); };
  const ValueId anchors = pairs_of(b, l.reals("anchors"), {0, 1, 1, 2});
  const int64_t anchor_count = std::ssize(l.reals("anchors")) / 2;
  const int64_t classes = l.count("class_num");
  const ValueId x = l.input("X");
  const auto by_anchor = [&](ValueId channels) {
    const ValueId shape = b.concat({b.ints({0, anchor_count, -1}), b.dims(x, 2, 4)}, 0);
    return b.transpose(b.reshape(channels, shape), {0, 1, 3, 4, 2});
  };
  const ValueId cells = by_anchor(l.flag("iou_aware") ? b.slice(x, 1, anchor_count, Builder::kEnd) : x);

  ValueId confidence = sigmoid(b.slice(cells, 4, 4, 5));
  if (l.flag("iou_aware")) {
    const float share = l.real("iou_aware_factor", 0.5F);
    const ValueId iou = sigmoid(by_anchor(b.slice(x, 1, 0, anchor_count)));
    confidence = b.times(b.binary(op::BinaryKind::Pow, confidence, b.scalar(1 - share)),
                         b.binary(op::BinaryKind::Pow, iou, b.scalar(share)));
  }
  const ValueId is_doubtful = b.binary(op::BinaryKind::Less, confidence, b.scalar(l.real("conf_thresh")));

  const ValueId grid = width_and_height(b, x);
  const ValueId image =
      b.reshape_to(b.gather(b.cast(l.input("ImgSize"), DType::F32), b.ints({1, 0}), 1), {0, 1, 1, 1, 2});
  const ValueId cell_size = b.divide(image, grid);
  const float stretch = l.real("scale_x_y", 1);
  const ValueId offsets = b.affine(sigmoid(b.slice(cells, 4, 0, 2)), stretch, (1 - stretch) / 2);
  const ValueId centres = b.times(b.plus(offsets, cell_positions(b, grid)), cell_size);
  const ValueId half_anchors = b.affine(anchors, 0.5F / static_cast<float>(l.count("downsample_ratio")));
  const ValueId reach = b.times(b.times(b.unary(op::UnaryKind::Exp, b.slice(cells, 4, 2, 4)), half_anchors), cell_size);
  ValueId first = b.minus(centres, reach);
  ValueId last = b.plus(centres, reach);
  if (l.flag("clip_bbox", true)) {
    first = b.activate(op::ActivationKind::Relu, first);
    last = b.binary(op::BinaryKind::Min, last, b.affine(image, 1, -1));
  }
  const auto listed = [&](ValueId id, int64_t width) {
    return b.reshape_to(b.where(is_doubtful, b.scalar(0), id), {0, -1, width});
  };
  return std::vector{listed(b.concat({first, last}, 4), 4),
                     listed(b.times(sigmoid(b.slice(cells, 4, 5, Builder::kEnd)), confidence), classes)};
}

std::vector<float> aspect_ratios(const ForeignLayer& l) {
  constexpr size_t kMostRatios = 256;
  const std::vector<float> given = l.reals("aspect_ratios");
  require(given.size() <= kMostRatios, "there are {} aspect ratios; the limit is {}", given.size(), kMostRatios);
  std::vector<float> ratios{1};
  for (const float ratio : given) {
    if (std::ranges::any_of(ratios, [&](float seen) { return std::abs(seen - ratio) < 1e-6F; })) continue;
    ratios.push_back(ratio);
    if (l.flag("flip", true)) ratios.push_back(1 / ratio);
  }
  return ratios;
}

// Half the width and half the height of each prior of a cell.
std::vector<float> prior_reaches(const ForeignLayer& l) {
  const std::vector<float> smallest = l.reals("min_sizes");
  const std::vector<float> largest = l.reals("max_sizes");
  require(largest.empty() || largest.size() == smallest.size(), "{} max_sizes do not pair with {} min_sizes",
          largest.size(), smallest.size());
  const std::vector<float> ratios = aspect_ratios(l);
  std::vector<float> reaches;
  for (size_t i = 0; i < smallest.size(); ++i) {
    const auto first = std::ssize(reaches);
    for (const float ratio : ratios) {
      reaches.insert(reaches.end(), {smallest[i] * std::sqrt(ratio) / 2, smallest[i] / std::sqrt(ratio) / 2});
    }
    if (largest.empty()) continue;
    const auto position = l.flag("min_max_aspect_ratios_order") ? reaches.begin() + first + 2 : reaches.end();
    reaches.insert(position, 2, std::sqrt(smallest[i] * largest[i]) / 2);
  }
  return reaches;
}

Lowered prior_box(const ForeignLayer& l) {
  Builder& b = l.b;
  const ValueId grid = width_and_height(b, l.input("Input"));
  const ValueId image = width_and_height(b, l.input("Image"));
  const std::vector<float> given_steps{l.real("step_w", 0), l.real("step_h", 0)};
  const ValueId steps = given_steps[0] == 0 || given_steps[1] == 0 ? b.divide(image, grid) : b.floats(given_steps);
  const ValueId centres =
      b.unsqueeze(b.times(b.affine(cell_positions(b, grid), 1, l.real("offset", 0.5F)), steps), {2});
  const ValueId reach = pairs_of(b, prior_reaches(l), {0, 2});
  ValueId boxes = b.concat({b.divide(b.minus(centres, reach), image), b.divide(b.plus(centres, reach), image)}, 3);
  if (l.flag("clip", true)) boxes = b.activate(op::ActivationKind::Clip, boxes, 0, 1);
  return std::vector{boxes, b.expand(b.floats(l.reals("variances")), b.shape_of(boxes))};
}

Lowered box_coder(const ForeignLayer& l) {
  if (l.text("code_type") != "decode_center_size") unsupported("code type '{}'", l.text("code_type"));
  Builder& b = l.b;
  const auto per_prior = [&](ValueId id) { return l.integer("axis", 0) == 0 ? id : b.unsqueeze(id, {1}); };
  const auto half = [&](ValueId id, int64_t which) { return b.slice(id, -1, 2 * which, 2 * which + 2); };
  // In pixels, a box includes its last row and column.
  const float edge = l.flag("box_normalized", true) ? 0 : 1;

  ValueId codes = l.input("TargetBox");
  if (l.has("PriorBoxVar")) {
    codes = b.times(codes, per_prior(l.input("PriorBoxVar")));
  } else if (l.has("variance")) {
    codes = b.times(codes, b.floats(l.reals("variance")));
  }
  const ValueId priors = per_prior(l.input("PriorBox"));
  const ValueId sizes = b.affine(b.minus(half(priors, 1), half(priors, 0)), 1, edge);
  const ValueId centres = b.plus(b.times(b.affine(half(codes, 0), 1, 0.5F), sizes), half(priors, 0));
  const ValueId reach = b.times(b.unary(op::UnaryKind::Exp, half(codes, 1)), b.affine(sizes, 0.5F));
  return b.concat({b.minus(centres, reach), b.affine(b.plus(centres, reach), 1, -edge)}, -1);
}

Lowered multiclass_nms(const ForeignLayer& l) {
  if (l.has("RoisNum") || l.rank("Scores") != 3) unsupported("boxes that differ by class");
  const op::MulticlassNmsT nms{.score_threshold = l.real("score_threshold"),
                               .iou_threshold = l.real("nms_threshold", 0.3F),
                               .eta = l.real("nms_eta", 1),
                               .candidates = l.integer("nms_top_k"),
                               .keep = l.integer("keep_top_k"),
                               .background = l.integer("background_label", 0),
                               .normalized = l.flag("normalized", true)};
  return l.b.add(nms, {l.input("BBoxes"), l.input("Scores")}, 3);
}

constexpr OperatorRow kDetectionRows[] = {
    {"yolo_box", "yolo_box", "X ImgSize", "Boxes Scores", yolo_box},
    {"prior_box", "prior_box", "Input Image", "Boxes Variances", prior_box},
    {"box_coder", "box_coder", "PriorBox PriorBoxVar TargetBox", "OutputBox", box_coder},
    {"multiclass_nms multiclass_nms2 multiclass_nms3", "multiclass_nms3", "BBoxes Scores RoisNum",
     "Out Index NmsRoisNum", multiclass_nms},
};

}  // namespace

std::span<const OperatorRow> detection_rows() { return kDetectionRows; }

}  // namespace bitfold::paddle
