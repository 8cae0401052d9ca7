#include "runtime_min/threads.h"

#include <hwy/base.h>
#include <tbb/global_control.h>
#include <tbb/info.h>
#include <tbb/parallel_for.h>

#include <algorithm>
#include <atomic>
#include <future>
#include <memory>
#include <mutex>

namespace bitfold {
namespace {

// Below this much work, handing a share to another thread takes longer than doing it.
constexpr int64_t kCostPerThread = 16384;

std::atomic<int> thread_cap = 0;
thread_local bool inside_loop = false;

struct InsideLoop {
  InsideLoop() { inside_loop = true; }
  ~InsideLoop() { inside_loop = false; }
};

}  // namespace

void set_thread_count(int count) {
  static std::mutex mutex;
  static std::unique_ptr<tbb::global_control> control;
  const std::lock_guard lock(mutex);
  control.reset();
  if (count > 0) control = std::make_unique<tbb::global_control>(tbb::global_control::max_allowed_parallelism, count);
  thread_cap = count;
}

int thread_count() {
  static const int cores = tbb::info::default_concurrency();
  if (inside_loop) return 1;
  const int cap = thread_cap;
  return cap > 0 ? std::min(cap, cores) : cores;
}

void parallel_for(int64_t count, const std::function<void(int64_t)>& work) {
  if (count <= 1 || thread_count() == 1) {
    for (int64_t index = 0; index < count; ++index) work(index);
    return;
  }
#if HWY_IS_TSAN
  // ThreadSanitizer cannot see how oneTBB's library orders its threads, and would report every loop.
  const auto every_other = [&](int64_t first) {
    const InsideLoop guard;
    for (int64_t index = first; index < count; index += 2) work(index);
  };
  std::future<void> odd = std::async(std::launch::async, every_other, 1);
  every_other(0);
  odd.get();
#else
  tbb::parallel_for(int64_t{0}, count, [&](int64_t index) {
    const InsideLoop guard;
    work(index);
  });
#endif
}

void parallel_ranges(int64_t count, int64_t cost, const std::function<void(int64_t, int64_t)>& work) {
  const int64_t parts = std::min({count * cost / kCostPerThread, int64_t{thread_count()}, count});
  if (parts > 1) {
    parallel_for(parts, [&](int64_t part) { work(count * part / parts, count * (part + 1) / parts); });
  } else if (count > 0) {
    work(0, count);
  }
}

}  // namespace bitfold
