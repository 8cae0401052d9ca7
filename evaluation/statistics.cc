#include "evaluation/statistics.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "graph/error.h"
#include "runtime_min/session.h"

namespace bitfold {
namespace {

using Scores = std::span<const float>;

bool are_probabilities(Scores scores) {
  return std::ranges::all_of(scores, [](float score) { return score >= 0; }) &&
         std::abs(std::accumulate(scores.begin(), scores.end(), 0.0) - 1) < 1e-3;
}

// A row of logits or probabilities, as a distribution.
class Distribution {
 public:
  Distribution(Scores scores, bool probabilities) : logits_(scores.begin(), scores.end()), weights_(scores.size()) {
    constexpr float kLeastProbability = 1e-12F;
    constexpr float kLargestLogit = 1e9F;
    for (float& logit : logits_) {
      if (probabilities) logit = std::log(std::max(kLeastProbability, logit));
      logit = std::min(std::max(-kLargestLogit, logit), kLargestLogit);
    }
    const float largest = *std::ranges::max_element(logits_);
    for (size_t i = 0; i < logits_.size(); ++i) {
      logits_[i] -= largest;
      // Smaller weights count for nothing, and are slow to compute.
      weights_[i] = logits_[i] > -80 ? std::exp(logits_[i]) : 0;
      total_ += weights_[i];
    }
  }

  double surprise(int64_t index) const { return std::log(total_) - logits_[static_cast<size_t>(index)]; }

  double divergence_to(const Distribution& other) const {
    double sum = 0;
    for (size_t i = 0; i < logits_.size(); ++i) sum += weights_[i] * (double{logits_[i]} - other.logits_[i]);
    return std::max(0.0, sum / total_ + std::log(other.total_ / total_));
  }

 private:
  std::vector<float> logits_;
  std::vector<float> weights_;
  double total_ = 0;
};

// How many classes come before `label`; a tie goes to the lower class.
int64_t rank_of_class(Scores scores, int64_t label) {
  const float own = scores[static_cast<size_t>(label)];
  return std::count_if(scores.begin(), scores.begin() + label, [&](float score) { return !(score < own); }) +
         std::count_if(scores.begin() + label + 1, scores.end(), [&](float score) { return !(score <= own); });
}

ClassSums::Hits hits_of(bool reference, bool candidate) {
  return {.reference = reference, .lost = reference && !candidate, .gained = candidate && !reference};
}

// The interval is Agresti and Min's for paired proportions, which stays sound when few samples change.
Accuracy accuracy_of(const ClassSums::Hits& hits, int64_t count) {
  const double percent = 100 / static_cast<double>(count);
  const auto total = static_cast<double>(count + 2);
  const auto change = static_cast<double>(hits.gained - hits.lost);
  const double margin = 1.96 * std::sqrt(static_cast<double>(hits.gained + hits.lost + 1) - change * change / total);
  return {{percent * static_cast<double>(hits.reference), percent * (static_cast<double>(hits.reference) + change)},
          std::max(-100.0, 100 * (change - margin) / total),
          std::min(100.0, 100 * (change + margin) / total)};
}

// The number of classes in shapes such as N x C, N x C x 1 x 1 and N x 1 x C; otherwise 0.
int64_t classes_in_vector(const Shape& shape) {
  if (shape.empty()) return 0;
  const int64_t size = shape.size() == 1 ? shape[0] : dim_product(shape, 1, shape.size());
  return size > 1 && (size == shape.back() || (shape.size() > 3 && size == shape[1])) ? size : 0;
}

// The axes along which a tensor may join things of different kinds, such as boxes and scores.
std::vector<size_t> channel_axes(const Shape& shape) {
  constexpr int64_t kMostChannels = 2048;
  if (shape.size() < 2) return {};
  const size_t last = shape.size() - 1;
  std::vector<size_t> axes{last};
  if (shape.size() == 4) {
    if (shape[2] == shape[3] || (shape[1] != shape[2] && shape[1] < shape[3])) axes = {1};
  } else if (shape[1] < shape[last]) {
    axes.push_back(1);
  }
  std::erase_if(axes, [&](size_t axis) { return shape[axis] < 2 || shape[axis] > kMostChannels; });
  return axes;
}

// Of rows that hold class, score, x1, y1, x2, y2.
float detection_overlap(const float* a, const float* b) {
  const auto area = [](const float* box) { return (box[4] - box[2]) * (box[5] - box[3]); };
  if (std::equal(a + 2, a + 6, b + 2)) return 1;
  const float shared = std::max(0.0F, std::min(a[4], b[4]) - std::max(a[2], b[2])) *
                       std::max(0.0F, std::min(a[5], b[5]) - std::max(a[3], b[3]));
  return shared / (area(a) + area(b) - shared);
}

}  // namespace

double sqnr_of(double signal, double noise) {
  return noise == 0 ? kSqnrLimit : std::clamp(10 * std::log10(signal / noise), -kSqnrLimit, kSqnrLimit);
}

int64_t best_class(std::span<const float> scores) { return std::ranges::max_element(scores) - scores.begin(); }

void Moments::add(const Moments& other) {
  sum += other.sum;
  squares += other.squares;
  min = std::min(min, other.min);
  max = std::max(max, other.max);
}

double Moments::variance(int64_t count) const {
  const auto total = static_cast<double>(count);
  return min < max ? std::max(0.0, squares / total - sum * sum / (total * total)) : 0;
}

void ErrorSums::add(float expected, float actual) {
  const double error = double{actual} - expected;
  if (!std::isfinite(error)) {
    broken += expected != actual && !(std::isnan(expected) && std::isnan(actual));
    return;
  }
  ++count;
  differing += error != 0;
  reference.add(expected);
  candidate.add(actual);
  fourth_powers += double{expected} * expected * expected * expected;
  noise += error * error;
}

void ErrorSums::add(const ErrorSums& other) {
  count += other.count;
  differing += other.differing;
  broken += other.broken;
  reference.add(other.reference);
  candidate.add(other.candidate);
  fourth_powers += other.fourth_powers;
  noise += other.noise;
}

double ErrorSums::sqnr() const { return broken > 0 ? -kSqnrLimit : sqnr_of(reference.squares, noise); }

double ErrorSums::cosine() const {
  if (broken == 0 && noise == 0) return 1;
  if (broken > 0 || reference.squares == 0 || candidate.squares == 0) return 0;
  const double dot = (reference.squares + candidate.squares - noise) / 2;
  return std::clamp(dot / std::sqrt(reference.squares * candidate.squares), -1.0, 1.0);
}

double ErrorSums::active_count() const {
  return fourth_powers > 0 ? reference.squares * reference.squares / fourth_powers : 0;
}

void ClassSums::add(const ClassSums& other) {
  const auto add_hits = [](Hits& total, const Hits& more) {
    total = {total.reference + more.reference, total.lost + more.lost, total.gained + more.gained};
  };
  rows += other.rows;
  classes = std::max(classes, other.classes);
  agreeing += other.agreeing;
  kl += other.kl;
  probabilities = probabilities && other.probabilities;
  labelled += other.labelled;
  largest_label = std::max(largest_label, other.largest_label);
  add_hits(top1, other.top1);
  add_hits(top5, other.top5);
  predicted_tokens += other.predicted_tokens;
  surprise.reference += other.surprise.reference;
  surprise.candidate += other.surprise.candidate;
}

OutputStatistics::OutputStatistics(const Tensor& reference, const Tensor& candidate, const OutputContext& context)
    : samples_(1), kind_(context.kind), is_float_(reference.dtype() == DType::F32) {
  if (kind_ == OutputKind::Dense && reference.size() != candidate.size()) {
    fail(
        "has shape {} in the reference and {} in the candidate; if rounding changes its size, keep the layers that "
        "decide that in float, or cut the model before them with --outputs",
        to_string(reference.shape()), to_string(candidate.shape()));
  }
  const Tensor actual = is_float_ ? candidate.cast(DType::F32) : candidate;
  if (!is_float_) {
    measure_integers(reference, actual);
  } else if (kind_ == OutputKind::Dense) {
    measure_dense(reference, actual.reshaped(reference.shape()), context);
  } else if (kind_ == OutputKind::Detections && reference.rank() > 1 && reference.shape().back() == 6) {
    measure_detections(reference, actual);
  } else {
    const auto element = [](const Tensor& tensor, int64_t i) {
      return i < tensor.size() ? tensor.data<float>()[i] : 0;
    };
    for (int64_t i = 0; i < std::max(reference.size(), actual.size()); ++i) {
      errors_.add(element(reference, i), element(actual, i));
    }
  }
}

void OutputStatistics::measure_dense(const Tensor& reference, const Tensor& candidate, const OutputContext& context) {
  if (reference.size() == 0) return;
  measure_classes(reference, candidate, context);
  const Shape& shape = reference.shape();
  const float* expected = reference.data<float>();
  const float* actual = candidate.data<float>();
  // A rare class is lost in any model, so probabilities are judged by their divergence alone.
  const bool by_channel = !is_class_scores_ || !classes_.probabilities;
  for (const size_t axis : by_channel ? channel_axes(shape) : std::vector<size_t>()) {
    std::vector<ErrorSums> sums(static_cast<size_t>(shape[axis]));
    const int64_t run = dim_product(shape, axis + 1, shape.size());
    for (int64_t i = 0; i < reference.size();) {
      for (ErrorSums& channel : sums) {
        for (const int64_t end = i + run; i < end; ++i) channel.add(expected[i], actual[i]);
      }
    }
    channels_.push_back({axis, std::move(sums)});
  }
  if (channels_.empty()) {
    for (int64_t i = 0; i < reference.size(); ++i) errors_.add(expected[i], actual[i]);
  } else {
    for (const ErrorSums& channel : channels_[0].sums) errors_.add(channel);
  }
}

void OutputStatistics::measure_classes(const Tensor& reference, const Tensor& candidate, const OutputContext& context) {
  const Shape& shape = reference.shape();
  const int64_t vector_classes = classes_in_vector(shape);
  const int64_t count = vector_classes > 0 ? vector_classes
                        : shape.empty()    ? 0
                        : shape.size() > 3 ? shape[1]
                                           : shape.back();
  if (count < 2) return;
  const auto row_of = [&](const Tensor& tensor, int64_t row) {
    return Scores(tensor.data<float>() + row * count, static_cast<size_t>(count));
  };
  is_class_scores_ = vector_classes > 0 ||
                     (shape.size() == 3 && (!context.next_tokens.empty() || are_probabilities(row_of(reference, 0))));
  if (!is_class_scores_ && !context.needs_classes) return;

  const bool is_map = vector_classes == 0 && shape.size() > 3;
  const Tensor expected = is_map ? to_layout(reference, Layout::ChannelsLast) : reference;
  const Tensor actual = is_map ? to_layout(candidate, Layout::ChannelsLast) : candidate;
  classes_.rows = reference.size() / count;
  classes_.classes = count;
  for (int64_t row = 0; row < classes_.rows; ++row) {
    classes_.probabilities = classes_.probabilities && are_probabilities(row_of(expected, row));
  }
  for (int64_t row = 0; row < classes_.rows; ++row) {
    const Distribution wanted(row_of(expected, row), classes_.probabilities);
    const Distribution got(row_of(actual, row), classes_.probabilities);
    classes_.kl += wanted.divergence_to(got);
    const int64_t before = best_class(row_of(expected, row));
    const int64_t after = best_class(row_of(actual, row));
    classes_.agreeing += before == after;
    if (before != after && classes_.rows == 1) change_ = fmt::format("class {} became {}", before, after);
    const int64_t next = context.next_tokens.empty() ? kNoLabel : context.next_tokens[static_cast<size_t>(row)];
    if (next == kNoLabel) continue;
    ++classes_.predicted_tokens;
    classes_.surprise.reference += wanted.surprise(next);
    classes_.surprise.candidate += got.surprise(next);
  }

  if (vector_classes == 0 || context.label == kNoLabel) return;
  classes_.labelled = 1;
  classes_.largest_label = context.label;
  if (context.label >= count) return;
  const int64_t before = rank_of_class(row_of(expected, 0), context.label);
  const int64_t after = rank_of_class(row_of(actual, 0), context.label);
  classes_.top1 = hits_of(before < 1, after < 1);
  classes_.top5 = hits_of(before < 5, after < 5);
}

void OutputStatistics::measure_integers(const Tensor& reference, const Tensor& candidate) {
  // The count and the indices of detections follow from the boxes, which are measured themselves.
  if (kind_ == OutputKind::Detections) return;
  std::vector<int64_t> expected = reference.to_ints();
  std::vector<int64_t> actual = candidate.to_ints();
  items_ = std::max(reference.size(), candidate.size());
  for (size_t i = 0; i < std::min(expected.size(), actual.size()); ++i) {
    errors_.add(static_cast<float>(expected[i]), static_cast<float>(actual[i]));
  }
  items_kept_ = errors_.count - errors_.differing;
  if (kind_ == OutputKind::Dense) return;
  std::ranges::sort(expected);
  std::ranges::sort(actual);
  std::vector<int64_t> common;
  std::ranges::set_intersection(expected, actual, std::back_inserter(common));
  items_kept_ = std::ssize(common);
}

// Each confident box is paired with the candidate's box of its class that overlaps it most.
void OutputStatistics::measure_detections(const Tensor& reference, const Tensor& candidate) {
  constexpr float kConfident = 0.3F;
  constexpr float kLeastOverlap = 0.5F;
  for (int64_t row = 0; row < reference.size() / 6; ++row) {
    const float* box = reference.data<float>() + 6 * row;
    if (box[1] < kConfident) continue;
    const float* match = nullptr;
    float best = kLeastOverlap;
    for (int64_t other = 0; other < candidate.size() / 6; ++other) {
      const float* found = candidate.data<float>() + 6 * other;
      if (found[0] != box[0] || found[1] < box[1] / 2 || !(detection_overlap(box, found) > best)) continue;
      best = detection_overlap(box, found);
      match = found;
    }
    ++items_;
    items_kept_ += match != nullptr;
    for (int column = 0; column < 6; ++column) errors_.add(box[column], match != nullptr ? match[column] : 0);
  }
  // Scores in falling order show boxes that were added too, and give figures where no box is confident.
  std::array<std::vector<float>, 2> scores;
  for (size_t model = 0; model < scores.size(); ++model) {
    const Tensor& rows = model == 0 ? reference : candidate;
    for (int64_t at = 1; at < rows.size(); at += 6) scores[model].push_back(std::max(0.0F, rows.data<float>()[at]));
    scores[model].resize(static_cast<size_t>(std::max(reference.size(), candidate.size()) / 6));
    std::ranges::sort(scores[model], std::greater());
  }
  for (size_t i = 0; i < scores[0].size(); ++i) errors_.add(scores[0][i], scores[1][i]);
  if (items_kept_ < items_) change_ = fmt::format("{} of {} boxes lost", items_ - items_kept_, items_);
}

void OutputStatistics::add(const OutputStatistics& other) {
  if (samples_ == 0) {
    *this = other;
    return;
  }
  samples_ += other.samples_;
  is_class_scores_ = is_class_scores_ && other.is_class_scores_;
  errors_.add(other.errors_);
  classes_.add(other.classes_);
  items_ += other.items_;
  items_kept_ += other.items_kept_;
  for (Channels& total : channels_) {
    const auto more = std::ranges::find(other.channels_, total.axis, &Channels::axis);
    if (more == other.channels_.end()) continue;
    if (more->sums.size() != total.sums.size()) total.sums.clear();
    for (size_t i = 0; i < total.sums.size(); ++i) total.sums[i].add(more->sums[i]);
  }
}

OutputMetrics OutputStatistics::metrics(std::string name) const {
  const auto share = [](auto part, int64_t whole) { return static_cast<double>(part) / static_cast<double>(whole); };
  OutputMetrics metrics{.name = std::move(name), .collapse = collapse()};
  if (is_float_) {
    metrics.cosine = errors_.cosine();
    metrics.sqnr = errors_.sqnr();
  }
  if (items_ > 0) metrics.agreement = share(items_kept_, items_);
  if (classes_.rows > 0) {
    metrics.kl = share(classes_.kl, classes_.rows);
    metrics.agreement = share(classes_.agreeing, classes_.rows);
  }
  if (classes_.labelled > 0 && classes_.largest_label < classes_.classes) {
    metrics.top1 = accuracy_of(classes_.top1, classes_.labelled);
    if (classes_.classes > 5) metrics.top5 = accuracy_of(classes_.top5, classes_.labelled);
  }
  if (classes_.predicted_tokens > 0) {
    const auto perplexity = [&](double sum) {
      return std::exp(std::min(share(sum, classes_.predicted_tokens), 100.0));
    };
    metrics.perplexity = {perplexity(classes_.surprise.reference), perplexity(classes_.surprise.candidate)};
  }
  return metrics;
}

}  // namespace bitfold
