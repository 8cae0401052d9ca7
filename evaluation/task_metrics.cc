#include "evaluation/task_metrics.h"

#include <algorithm>

#include "converter/edit_distance.h"
#include "evaluation/statistics.h"
#include "runtime_min/session.h"

namespace bitfold {
namespace {

std::vector<int64_t> best_classes(const Tensor& scores, int64_t classes) {
  std::vector<int64_t> best;
  for (int64_t at = 0; at < scores.size(); at += classes) {
    best.push_back(best_class({scores.data<float>() + at, static_cast<size_t>(classes)}));
  }
  return best;
}

// The class of each pixel, or kNoLabel for the background of a one-channel mask.
std::vector<int64_t> mask_classes(const Tensor& map, double threshold) {
  constexpr int64_t kMostMaskClasses = 1 << 16;
  if (map.dtype() != DType::F32) {
    std::vector<int64_t> classes = map.to_ints();
    for (int64_t& id : classes) id = id > 0 && id < kMostMaskClasses ? id : kNoLabel;
    return classes;
  }
  const Shape& shape = map.shape();
  if (shape.size() == 4 && std::min(shape[1], shape[3]) > 1) {
    const bool channels_last = shape[2] != shape[3] && shape[3] < shape[1];
    return channels_last ? best_classes(map, shape[3]) : best_classes(to_layout(map, Layout::ChannelsLast), shape[1]);
  }
  std::vector<int64_t> classes;
  for (const float value : map.values<float>()) classes.push_back(value > threshold ? 0 : kNoLabel);
  return classes;
}

std::vector<int64_t> read_ctc(const Tensor& scores, int64_t blank) {
  const int64_t classes = scores.shape().back();
  require(blank >= -classes && blank < classes, "--ctc-blank is {}, and there are {} classes", blank, classes);
  std::vector<int64_t> text = best_classes(scores.cast(DType::F32), classes);
  text.erase(std::unique(text.begin(), text.end()), text.end());
  std::erase(text, blank < 0 ? blank + classes : blank);
  return text;
}

}  // namespace

MaskOverlap::MaskOverlap(const Tensor& reference, const Tensor& candidate, double threshold) {
  require(reference.shape() == candidate.shape(), "masks of shapes {} and {} cannot be compared",
          to_string(reference.shape()), to_string(candidate.shape()));
  const std::vector<int64_t> expected = mask_classes(reference, threshold);
  const std::vector<int64_t> actual = mask_classes(candidate.cast(reference.dtype()), threshold);
  for (size_t i = 0; i < expected.size(); ++i) {
    classes_.resize(std::max(classes_.size(), static_cast<size_t>(std::max(expected[i], actual[i]) + 1)));
    if (expected[i] != kNoLabel) ++classes_[static_cast<size_t>(expected[i])].either;
    if (actual[i] == kNoLabel) continue;
    Counts& counts = classes_[static_cast<size_t>(actual[i])];
    ++(actual[i] == expected[i] ? counts.both : counts.either);
  }
}

void MaskOverlap::add(const MaskOverlap& other) {
  classes_.resize(std::max(classes_.size(), other.classes_.size()));
  for (size_t i = 0; i < other.classes_.size(); ++i) {
    classes_[i].both += other.classes_[i].both;
    classes_[i].either += other.classes_[i].either;
  }
}

double MaskOverlap::iou() const {
  double sum = 0;
  int present = 0;
  for (const Counts& counts : classes_) {
    if (counts.either == 0) continue;
    sum += static_cast<double>(counts.both) / static_cast<double>(counts.either);
    ++present;
  }
  return present > 0 ? sum / present : 1;
}

CharacterErrors::CharacterErrors(const Tensor& reference, const Tensor& candidate, int64_t blank) {
  require(reference.rank() >= 2 && candidate.rank() >= 2, "CTC scores need steps and classes, and the shape is {}",
          to_string(reference.shape()));
  const std::vector<int64_t> expected = read_ctc(reference, blank);
  const std::vector<int64_t> actual = read_ctc(candidate, blank);
  characters_ = std::ssize(expected);
  edits_ = static_cast<int64_t>(edit_distance<int64_t>(expected, actual));
}

void CharacterErrors::add(const CharacterErrors& other) {
  edits_ += other.edits_;
  characters_ += other.characters_;
}

double CharacterErrors::rate() const {
  return static_cast<double>(edits_) / static_cast<double>(std::max<int64_t>(characters_, 1));
}

}  // namespace bitfold
