#pragma once

#include <cstdint>
#include <functional>

namespace bitfold {

// Caps the threads of the whole process; 0 means one per available core, which is the default.
void set_thread_count(int count);

// How many threads a parallel_for from here would use: 1 inside another one.
int thread_count();

// Calls `work` for each index below `count`, in any order, and rethrows the first exception.
// Loops inside `work` run serially, so samples can be spread over threads with no change to the code beneath.
void parallel_for(int64_t count, const std::function<void(int64_t)>& work);

// Covers [0, count) with calls work(first, last), sharing it out only when that pays.
// `cost` is the work for one index, roughly in elements touched.
void parallel_ranges(int64_t count, int64_t cost, const std::function<void(int64_t, int64_t)>& work);

}  // namespace bitfold
