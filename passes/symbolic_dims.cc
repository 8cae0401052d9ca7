#include "passes/symbolic_dims.h"

#include <algorithm>
#include <iterator>

namespace bitfold {
namespace {

// Keeps every operation quick, however long a chain of arithmetic is.
constexpr size_t kMostSymbols = 16;

}  // namespace

Dim DimAlgebra::named(Operation operation, const Dims& operands) {
  const auto [entry, added] = names_.try_emplace({operation, operands});
  if (added) entry->second = unknown();
  return entry->second;
}

Dim DimAlgebra::sum(const Dim& a, const Dim& b) {
  if (a.is(0) || b.is(0)) return a.is(0) ? b : a;
  Dim result = a;
  if (a.symbols == b.symbols && !__builtin_add_overflow(a.factor, b.factor, &result.factor)) return result;
  return named(Operation::kSum, {std::min(a, b), std::max(a, b)});
}

Dim DimAlgebra::product(const Dim& a, const Dim& b) {
  Dim result;
  if (__builtin_mul_overflow(a.factor, b.factor, &result.factor) ||
      a.symbols.size() + b.symbols.size() > kMostSymbols) {
    return named(Operation::kProduct, {a, b});
  }
  if (result.factor != 0) std::ranges::merge(a.symbols, b.symbols, std::back_inserter(result.symbols));
  return result;
}

Dim DimAlgebra::product(const Dims& dims) {
  Dim result;
  for (const Dim& dim : dims) result = product(result, dim);
  return result;
}

Dim DimAlgebra::quotient(const Dim& a, const Dim& b) {
  const bool exact =
      b.factor != 0 && std::ranges::includes(a.symbols, b.symbols) && (a.is_number() || a.factor % b.factor == 0);
  if (!exact) return named(Operation::kQuotient, {a, b});
  Dim result{a.factor / b.factor};
  std::ranges::set_difference(a.symbols, b.symbols, std::back_inserter(result.symbols));
  return result;
}

Dim DimAlgebra::broadcast(const Dim& a, const Dim& b) {
  if (a == b || b.is(1)) return a;
  if (a.is(1)) return b;
  if (a.is_number() || b.is_number()) return a.is_number() ? a : b;
  // The result is named by the set of dimensions in it, so that a residual connection leaves it as it was.
  const auto members = [&](const Dim& dim) {
    const auto found = broadcast_operands_.find(dim);
    return found == broadcast_operands_.end() ? Dims{dim} : found->second;
  };
  const Dims left = members(a);
  const Dims right = members(b);
  Dims all;
  std::set_union(left.begin(), left.end(), right.begin(), right.end(), std::back_inserter(all));
  Dim result = named(Operation::kBroadcast, all);
  if (all.size() <= kMostSymbols) broadcast_operands_.emplace(result, all);
  return result;
}

Dims DimAlgebra::broadcast(const Dims& a, const Dims& b) {
  Dims result = a.size() >= b.size() ? a : b;
  const Dims& shorter = a.size() >= b.size() ? b : a;
  std::transform(shorter.rbegin(), shorter.rend(), result.rbegin(), result.rbegin(),
                 [&](const Dim& x, const Dim& y) { return broadcast(x, y); });
  return result;
}

}  // namespace bitfold
