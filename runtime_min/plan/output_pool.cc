#include "runtime_min/plan/output_pool.h"

#include <utility>

namespace bitfold {

Tensor allocate_bytes(size_t bytes) { return {DType::I64, {ceil_div(static_cast<int64_t>(bytes), sizeof(int64_t))}}; }

Tensor OutputPool::take(size_t bytes) {
  constexpr size_t kSmallestPooled = 16384;
  if (bytes < kSmallestPooled || most_idle_ == 0) return allocate_bytes(bytes);
  Tensor block = take_idle(bytes);
  if (!block) block = allocate_with_headroom(bytes);
  const auto release = [pool = weak_from_this(), block](std::byte* /*data*/) {
    if (const std::shared_ptr<OutputPool> alive = pool.lock()) alive->give_back(block);
  };
  return {block.dtype(), block.shape(), std::shared_ptr<std::byte>(block.data<std::byte>(), release)};
}

Tensor OutputPool::take_idle(size_t bytes) {
  const std::lock_guard lock(mutex_);
  const auto found = idle_.lower_bound(bytes);
  if (found != idle_.end() && found->first <= 2 * bytes) return std::move(idle_.extract(found).mapped());
  // The sizes have moved on, and keeping these would raise the peak.
  idle_.clear();
  return {};
}

void OutputPool::give_back(const Tensor& block) {
  const std::lock_guard lock(mutex_);
  if (idle_.size() < most_idle_) idle_.emplace(block.bytes().size(), block);
}

}  // namespace bitfold
