#pragma once

#include <algorithm>
#include <numeric>
#include <span>
#include <utility>
#include <vector>

namespace bitfold {

// The fewest insertions, deletions and substitutions that turn `a` into `b`.
template <class Letter>
size_t edit_distance(std::span<const Letter> a, std::span<const Letter> b) {
  std::vector<size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), size_t{0});
  for (const Letter letter : a) {
    size_t diagonal = row[0]++;
    for (size_t j = 0; j < b.size(); ++j) {
      diagonal = std::exchange(row[j + 1], std::min({row[j] + 1, row[j + 1] + 1, diagonal + (letter != b[j])}));
    }
  }
  return row.back();
}

}  // namespace bitfold
