#pragma once

#include <map>
#include <memory>
#include <mutex>

#include "graph/tensor.h"

namespace bitfold {

// Reuses the memory of outputs that the caller has released. The allocator gives large blocks back to the system, and
// faulting them in again costs a decoder more than its layers do, since every token has new keys and values.
class OutputPool : public std::enable_shared_from_this<OutputPool> {
 public:
  explicit OutputPool(size_t most_idle) : most_idle_(most_idle) {}

  // At least `bytes`. The tensor may outlive the pool.
  Tensor take(size_t bytes);

 private:
  Tensor take_idle(size_t bytes);
  void give_back(const Tensor& block);

  size_t most_idle_;
  std::mutex mutex_;
  std::multimap<size_t, Tensor> idle_;  // by size
};

// In words, so that the limit on a tensor's elements leaves room for the widest type.
Tensor allocate_bytes(size_t bytes);
// With room for the next few sizes of something that grows. Pages that are never touched cost nothing.
inline Tensor allocate_with_headroom(size_t bytes) { return allocate_bytes(bytes + bytes / 4); }

}  // namespace bitfold
