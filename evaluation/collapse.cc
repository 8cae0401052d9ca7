// Tells a useless model from one that is merely less accurate. docs/reports.md lists these rules.
#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "evaluation/statistics.h"

namespace bitfold {
namespace {

constexpr double kCollapsedSqnr = 5;
constexpr double kCollapsedLogitSqnr = 3;
// A score that varies by less than this decides nothing, so its relative error means nothing.
constexpr double kTellingScore = 0.2;

bool is_silent_score(const ErrorSums& sums) {
  return sums.reference.min >= 0 && sums.reference.max < kTellingScore && sums.candidate.peak() < 2 * kTellingScore &&
         (sums.candidate.min < sums.candidate.max || sums.reference.max < kTellingScore / 100);
}

// It varied in the reference, and no longer does. A few peaks that went missing are no proof of that.
bool is_dead_channel(const ErrorSums& channel, const ErrorSums& whole) {
  const double span = channel.reference.max - channel.reference.min;
  if (channel.count < 4 || span < std::min(kTellingScore, whole.reference.peak() / 10) || channel.sqnr() > 20)
    return false;
  if (channel.candidate.min == channel.candidate.max && 2 * channel.differing > channel.count) return true;
  return channel.active_count() >= 8 &&
         channel.candidate.variance(channel.count) < channel.reference.variance(channel.count) / 1000;
}

// It is mostly noise although it is well used, and the output as a whole looks sound.
bool is_drowned_channel(const ErrorSums& channel, const ErrorSums& whole) {
  const bool is_score = channel.reference.min >= 0 && channel.reference.max <= 1 && channel.reference.max >= 0.5F;
  const bool is_strong = channel.reference.variance(channel.count) >= whole.reference.variance(whole.count);
  return channel.sqnr() < 3 && channel.active_count() >= 30 && whole.sqnr() > 15 && (is_score || is_strong);
}

}  // namespace

std::string OutputStatistics::class_collapse() const {
  const auto rows = static_cast<double>(classes_.rows);
  const double kl = classes_.kl / rows;
  const double agreement = static_cast<double>(classes_.agreeing) / rows;
  const double limit = std::min(1.2, 0.4 * std::log(static_cast<double>(classes_.classes)));
  // Large values that are no logits, such as coordinates, diverge on any change.
  const bool diverges =
      (classes_.probabilities || errors_.sqnr() < 15) && (kl > 2.5 || (kl > limit && agreement <= 0.6));
  if (diverges) return fmt::format("KL is {:.3g}, and the top class agrees in {:.0f}% of cases", kl, 100 * agreement);
  const double least = classes_.probabilities ? 0.5 : kCollapsedLogitSqnr;
  const bool drowned =
      errors_.sqnr() < least && (agreement <= 0.6 || !classes_.probabilities) && !is_silent_score(errors_);
  return drowned ? fmt::format("SQNR is {:.1f} dB", errors_.sqnr()) : "";
}

std::string OutputStatistics::channel_collapse() const {
  for (const Channels& channels : channels_) {
    for (size_t i = 0; i < channels.sums.size(); ++i) {
      const ErrorSums& channel = channels.sums[i];
      if (!is_dead_channel(channel, errors_) && !is_drowned_channel(channel, errors_)) continue;
      return fmt::format(
          "channel {} of axis {} spans {:.3g} to {:.3g} in the reference and {:.3g} to {:.3g} here, at {:.1f} dB", i,
          channels.axis, channel.reference.min, channel.reference.max, channel.candidate.min, channel.candidate.max,
          channel.sqnr());
    }
  }
  return "";
}

std::string OutputStatistics::collapse() const {
  if (errors_.broken > 0) return fmt::format("{} values are NaN or infinite in only one of the models", errors_.broken);
  // Integers may be quantities, which differ everywhere and by little.
  if (items_ >= 4 && 4 * items_kept_ < items_ && (is_float_ || errors_.sqnr() < 15)) {
    return fmt::format("only {} of {} {} are kept", items_kept_, items_, is_float_ ? "boxes" : "values");
  }
  if (!is_float_ || errors_.count == 0) return "";
  if (kind_ != OutputKind::Dense) {
    return errors_.candidate.squares == 0 && errors_.reference.squares > 0 && samples_ >= 4 && items_ == 0
               ? "nothing is ever selected"
               : "";
  }
  if (is_class_scores_) {
    if (std::string seen = class_collapse(); !seen.empty()) return seen;
  } else if (errors_.sqnr() < kCollapsedSqnr && !is_silent_score(errors_)) {
    return fmt::format("SQNR is {:.1f} dB", errors_.sqnr());
  }
  return is_silent_score(errors_) ? "" : channel_collapse();
}

}  // namespace bitfold
