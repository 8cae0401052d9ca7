// Non-maximum suppression, as ONNX and Paddle define it.
#include <algorithm>
#include <limits>

#include "runtime_min/ops/operands.h"
#include "runtime_min/ops/registry.h"

namespace bitfold {
namespace {

struct Corners {
  float x1 = 0;
  float y1 = 0;
  float x2 = 0;
  float y2 = 0;
};

struct Detection {
  float score = 0;
  int64_t box = 0;
  int64_t label = 0;
};

struct Suppression {
  float score_threshold = -std::numeric_limits<float>::infinity();
  float iou_threshold = 0;
  float eta = 1;
  int64_t candidates = -1;  // of one class, before suppression
  int64_t survivors = -1;   // and after it
  float pixel = 0;          // what a box's last row and column add to its size
};

float overlap_ratio(const Corners& a, const Corners& b, float pixel) {
  const auto area = [&](const Corners& box) {
    return box.x2 < box.x1 || box.y2 < box.y1 ? 0 : (box.x2 - box.x1 + pixel) * (box.y2 - box.y1 + pixel);
  };
  const float shared = area({std::max(a.x1, b.x1), std::max(a.y1, b.y1), std::min(a.x2, b.x2), std::min(a.y2, b.y2)});
  return shared > 0 ? shared / (area(a) + area(b) - shared) : 0;
}

// Best first, with ties in their present order. A negative count keeps all.
void keep_best_detections(std::vector<Detection>& detections, int64_t count) {
  std::ranges::stable_sort(detections, std::ranges::greater{}, &Detection::score);
  if (count >= 0 && count < std::ssize(detections)) detections.resize(static_cast<size_t>(count));
}

class ScoredBoxes {
 public:
  explicit ScoredBoxes(Call& call) : boxes_(call.value(0).cast(DType::F32)), scores_(call.value(1).cast(DType::F32)) {
    if (scores_.rank() != 3 || boxes_.shape() != Shape{images(), count(), 4}) {
      fail("boxes have shape {} and scores {}; they must be [batch, n, 4] and [batch, classes, n]",
           to_string(boxes_.shape()), to_string(scores_.shape()));
    }
  }

  int64_t images() const { return scores_.shape()[0]; }
  int64_t classes() const { return count() == 0 ? 0 : scores_.shape()[1]; }
  int64_t count() const { return scores_.shape()[2]; }

  std::vector<Corners> boxes(int64_t image) const {
    std::vector<Corners> boxes;
    const float* box = boxes_.data<float>() + image * count() * 4;
    for (int64_t i = 0; i < count(); ++i, box += 4) boxes.push_back({box[0], box[1], box[2], box[3]});
    return boxes;
  }

  std::vector<Detection> survivors(int64_t image, int64_t label, const std::vector<Corners>& boxes,
                                   const Suppression& rules) const {
    std::vector<Detection> candidates;
    const float* scores = scores_.data<float>() + (image * classes() + label) * count();
    for (int64_t i = 0; i < count(); ++i) {
      if (scores[i] > rules.score_threshold) candidates.push_back({scores[i], i, label});
    }
    keep_best_detections(candidates, rules.candidates);
    std::vector<Detection> kept;
    float threshold = rules.iou_threshold;
    for (const Detection& candidate : candidates) {
      if (std::ssize(kept) == rules.survivors) break;
      const auto covers = [&](const Detection& better) {
        return overlap_ratio(boxes[static_cast<size_t>(better.box)], boxes[static_cast<size_t>(candidate.box)],
                             rules.pixel) > threshold;
      };
      if (std::ranges::any_of(kept, covers)) continue;
      kept.push_back(candidate);
      if (rules.eta < 1 && threshold > 0.5F) threshold *= rules.eta;
    }
    return kept;
  }

 private:
  Tensor boxes_;
  Tensor scores_;
};

Corners ordered_corners(const Corners& box, bool centered) {
  if (centered) return {box.x1 - box.x2 / 2, box.y1 - box.y2 / 2, box.x1 + box.x2 / 2, box.y1 + box.y2 / 2};
  return {std::min(box.x1, box.x2), std::min(box.y1, box.y2), std::max(box.x1, box.x2), std::max(box.y1, box.y2)};
}

void plan_nms(const op::NmsT& attributes, Call& call) {
  const ScoredBoxes input(call);
  Suppression rules;
  rules.survivors = call.has_input(2) ? std::max<int64_t>(single_value(call, 2).to_ints()[0], 0) : 0;
  if (call.has_input(3)) rules.iou_threshold = single_value(call, 3).to_floats()[0];
  if (call.has_input(4)) rules.score_threshold = single_value(call, 4).to_floats()[0];
  std::vector<int64_t> rows;
  for (int64_t image = 0; image < input.images() && input.classes() > 0; ++image) {
    std::vector<Corners> boxes = input.boxes(image);
    for (Corners& box : boxes) box = ordered_corners(box, attributes.center_boxes);
    for (int64_t label = 0; label < input.classes(); ++label) {
      for (const Detection& found : input.survivors(image, label, boxes, rules))
        rows.insert(rows.end(), {image, label, found.box});
    }
  }
  call.result(0, Tensor::of({std::ssize(rows) / 3, 3}, rows));
}

void plan_multiclass_nms(const op::MulticlassNmsT& attributes, Call& call) {
  const ScoredBoxes input(call);
  const Suppression rules{.score_threshold = attributes.score_threshold,
                          .iou_threshold = attributes.iou_threshold,
                          .eta = attributes.eta,
                          .candidates = attributes.candidates,
                          .pixel = attributes.normalized ? 0.0F : 1.0F};
  std::vector<float> rows;
  std::vector<int32_t> box_numbers;
  std::vector<int32_t> counts;
  for (int64_t image = 0; image < input.images(); ++image) {
    const std::vector<Corners> boxes = input.boxes(image);
    std::vector<Detection> detections;
    for (int64_t label = 0; label < input.classes(); ++label) {
      if (label == attributes.background) continue;
      std::ranges::copy(input.survivors(image, label, boxes, rules), std::back_inserter(detections));
    }
    keep_best_detections(detections, attributes.keep);
    std::ranges::stable_sort(detections, {}, &Detection::label);
    for (const Detection& found : detections) {
      const Corners& box = boxes[static_cast<size_t>(found.box)];
      rows.insert(rows.end(), {static_cast<float>(found.label), found.score, box.x1, box.y1, box.x2, box.y2});
      box_numbers.push_back(static_cast<int32_t>(image * input.count() + found.box));
    }
    counts.push_back(static_cast<int32_t>(detections.size()));
  }
  call.result(0, Tensor::of({std::ssize(box_numbers), 6}, rows));
  if (call.has_output(1)) call.result(1, Tensor::of({std::ssize(box_numbers), 1}, box_numbers));
  if (call.has_output(2)) call.result(2, Tensor::of(counts));
}

}  // namespace

void add_nms_ops(Registry& registry) {
  registry.add(plan_nms);
  registry.add(plan_multiclass_nms);
}

}  // namespace bitfold
