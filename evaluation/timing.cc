#include "evaluation/timing.h"

#include <algorithm>
#include <chrono>

namespace bitfold {

Timing time_model(const Session& session, const std::vector<Tensor>& inputs, double seconds, int64_t runs) {
  const auto run_for = [&](double budget_ms, int64_t least) {
    std::vector<double> times;
    for (double spent = 0; std::ssize(times) < least || spent < budget_ms; spent += times.back()) {
      const auto start = std::chrono::steady_clock::now();
      session.run(inputs);
      times.push_back(std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start).count());
    }
    return times;
  };
  // The first run makes the plan, which may use up any budget.
  session.run(inputs);
  run_for(100 * seconds, 0);
  std::vector<double> times = runs > 0 ? run_for(0, runs) : run_for(1000 * seconds, 3);
  std::ranges::sort(times);
  return {times[times.size() / 2], times[0], times[times.size() * 9 / 10], std::ssize(times)};
}

}  // namespace bitfold
