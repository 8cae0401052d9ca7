#include "pipeline/precision_search.h"

#include <algorithm>
#include <cmath>

#include "quantizer/allocation.h"

namespace bitfold {
namespace {

// The search for the smallest model ends when a pass and a miss are this close in size.
constexpr double kCloseEnough = 1.03;
constexpr int kMostSizeTries = 6;

int most_trials(Effort effort) { return effort == Effort::Fast ? 5 : (effort == Effort::Default ? 7 : 10); }

// KL where there is one, and otherwise noise over signal; of the worst output.
double error_of(const Comparison& comparison) {
  double worst = 0;
  for (const OutputMetrics& output : comparison.outputs) {
    worst = std::max(worst, output.kl.value_or(std::pow(10.0, -output.sqnr.value_or(INFINITY) / 10)));
  }
  return worst;
}

class PrecisionSearch {
 public:
  explicit PrecisionSearch(const SearchProblem& problem) : problem_(problem), base_(problem.settings) {
    // Every layer gets a rule, so this only gives them all the defaults of a narrow model.
    base_.precision.bits = 4;
    costs_ = measure_layer_costs(problem.graph, *problem.calibration, base_, problem.target, stage("Weighing layers"));
  }

  SearchResult run() {
    const uint64_t ceiling = problem_.gates.max_size ? budget_within(*problem_.gates.max_size) : UINT64_MAX;
    Trial best = problem_.gates.on_accuracy() ? smallest_passing(ceiling) : fitting_trial(ceiling);
    points_[best.point].chosen = true;
    return {std::move(best.model), std::move(best.settings), std::move(points_)};
  }

 private:
  struct Trial {
    Settings settings;
    Quantized model;
    uint64_t weight_bytes = 0;  // as the allocation counts them
    uint64_t file_bytes = 0;
    bool passed = false;
    size_t point = 0;
  };

  QuantizeProgress stage(std::string name) const {
    return [this, name](size_t done, size_t total) { problem_.progress(name, done, total); };
  }

  Settings settings_for(const Allocation& allocation) const {
    Settings settings = base_;
    settings.rules.insert(settings.rules.end(), allocation.rules.begin(), allocation.rules.end());
    return settings;
  }

  // The bytes of weights that fill a file of this size, from a rough model that is quick to make.
  uint64_t budget_within(uint64_t size) const {
    const Allocation allocation = allocate_bits(costs_, size / 10 * 9);
    Settings settings = settings_for(allocation);
    settings.effort = Effort::Fast;
    settings.max_samples = 4;
    const uint64_t file =
        problem_.file_size(quantize(problem_.graph, problem_.calibration, settings, problem_.target).graph);
    return size + allocation.bytes > file ? size + allocation.bytes - file : 0;
  }

  Trial try_budget(uint64_t budget) {
    const Allocation allocation = allocate_bits(costs_, budget);
    Trial trial{.settings = settings_for(allocation), .weight_bytes = allocation.bytes, .point = points_.size()};
    trial.model = quantize(problem_.graph, problem_.calibration, trial.settings, problem_.target,
                           stage(fmt::format("Trial {}", points_.size() + 1)));
    trial.file_bytes = problem_.file_size(trial.model.graph);
    const Comparison comparison = problem_.compare(trial.model.graph);
    trial.passed = std::ranges::all_of(check_accuracy(comparison, problem_.gates), &Check::passed);
    points_.push_back({trial.file_bytes, error_of(comparison)});
    return trial;
  }

  // The budget is an estimate, and some formats store a width in a wider type. So it shrinks until the file fits.
  Trial fitting_trial(uint64_t budget) {
    const uint64_t limit = problem_.gates.max_size.value_or(UINT64_MAX);
    const uint64_t least = allocate_bits(costs_, 0).bytes;
    Trial trial = try_budget(budget);
    for (int tries = 1; trial.file_bytes > limit && trial.weight_bytes > least; ++tries) {
      const uint64_t excess = (trial.file_bytes - limit + 16) << (tries - 1);
      trial = try_budget(tries < kMostSizeTries ? trial.weight_bytes - std::min(excess, trial.weight_bytes) : 0);
    }
    return trial;
  }

  // Bisects the size's logarithm. The top of the range is tried only if nothing below it passes.
  Trial smallest_passing(uint64_t ceiling) {
    auto low = static_cast<double>(allocate_bits(costs_, 0).bytes);
    auto high = static_cast<double>(allocate_bits(costs_, ceiling).bytes);
    const double smallest = low;
    std::optional<Trial> best;
    for (int trials = most_trials(base_.effort); trials > 0 && high > low * kCloseEnough; --trials) {
      // Most gates are met between 2 and 8 bits, far below float.
      const double middle = std::min(std::sqrt(low * high), low * 2);
      Trial trial = fitting_trial(static_cast<uint64_t>(middle));
      if (trial.passed) {
        high = std::min(middle, static_cast<double>(trial.weight_bytes));
        if (!best || trial.file_bytes < best->file_bytes) best = std::move(trial);
      } else {
        low = middle;
      }
    }
    if (!best) return fitting_trial(ceiling);
    if (low == smallest && high > smallest) {
      Trial trial = try_budget(0);
      if (trial.passed) return trial;
    }
    return std::move(*best);
  }

  const SearchProblem& problem_;
  Settings base_;
  std::vector<LayerCosts> costs_;
  std::vector<SearchPoint> points_;
};

}  // namespace

SearchResult search_precision(const SearchProblem& problem) {
  require(problem.calibration != nullptr, "--bits auto measures each layer, so it needs --calibration");
  require(problem.gates.on_accuracy() || problem.gates.max_size,
          "--bits auto needs something to aim for: an accuracy gate such as --max-kl, or --max-size");
  return PrecisionSearch(problem).run();
}

}  // namespace bitfold
