#include <algorithm>
#include <map>
#include <queue>

#include "runtime_min/plan/plan.h"

namespace bitfold {
namespace {

constexpr int64_t kBufferAlignment = 64;

// Hands out the lowest gap that fits, which keeps reusing the memory that is already in cache.
class FreeList {
 public:
  size_t take(size_t bytes) {
    const auto gap = std::ranges::find_if(gaps_, [&](const auto& entry) { return entry.second >= bytes; });
    const auto [offset, size] = *gap;
    gaps_.erase(gap);
    if (size > bytes) gaps_[offset + bytes] = size - bytes;
    return offset;
  }

  void give_back(size_t offset, size_t bytes) {
    if (const auto next = gaps_.find(offset + bytes); next != gaps_.end()) {
      bytes += next->second;
      gaps_.erase(next);
    }
    const auto after = gaps_.lower_bound(offset);
    if (after != gaps_.begin() && std::prev(after)->first + std::prev(after)->second == offset) {
      std::prev(after)->second += bytes;
    } else {
      gaps_[offset] = bytes;
    }
  }

 private:
  std::map<size_t, size_t> gaps_ = {{0, SIZE_MAX}};  // size by offset
};

size_t reserved_bytes(const Buffer& buffer) {
  return static_cast<size_t>(round_up(static_cast<int64_t>(buffer.bytes) + 1, kBufferAlignment));
}

}  // namespace

void assign_arena(Plan& plan) {
  const auto dies_later = [](const Buffer* a, const Buffer* b) { return a->last_tick > b->last_tick; };
  std::priority_queue<Buffer*, std::vector<Buffer*>, decltype(dies_later)> live(dies_later);
  FreeList free;
  for (Buffer& buffer : plan.buffers) {  // they were made in order of first_tick
    if (buffer.kind != Buffer::Kind::Arena) continue;
    for (; !live.empty() && live.top()->last_tick < buffer.first_tick; live.pop()) {
      free.give_back(live.top()->offset, reserved_bytes(*live.top()));
    }
    buffer.offset = free.take(reserved_bytes(buffer));
    plan.arena_bytes = std::max(plan.arena_bytes, buffer.offset + reserved_bytes(buffer));
    live.push(&buffer);
  }
}

}  // namespace bitfold
