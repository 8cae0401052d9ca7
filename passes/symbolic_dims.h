// Dimensions that are not known until the model runs, but can be proved equal.
#pragma once

#include <compare>
#include <cstdint>
#include <map>
#include <optional>
#include <tuple>
#include <vector>

namespace bitfold {

// A number times a product of symbols. Each symbol stands for a value that is never negative, and with any of them the
// factor is positive.
struct Dim {
  int64_t factor = 1;
  std::vector<int> symbols;  // sorted

  bool operator==(const Dim&) const = default;
  bool operator<(const Dim& other) const { return std::tie(symbols, factor) < std::tie(other.symbols, other.factor); }
  bool is_number() const { return symbols.empty(); }
  bool is(int64_t number) const { return is_number() && factor == number; }
};

using Dims = std::vector<Dim>;

// Arithmetic on dimensions. A result that is no product gets a symbol, the same one for the same operands.
// Operands must not be negative.
class DimAlgebra {
 public:
  Dim unknown() { return {1, {next_symbol_++}}; }

  Dim sum(const Dim& a, const Dim& b);
  Dim product(const Dim& a, const Dim& b);
  Dim product(const Dims& dims);
  // Rounded down.
  Dim quotient(const Dim& a, const Dim& b);
  Dim broadcast(const Dim& a, const Dim& b);
  Dims broadcast(const Dims& a, const Dims& b);

 private:
  enum class Operation : uint8_t { kSum, kProduct, kQuotient, kBroadcast };
  Dim named(Operation operation, const Dims& operands);

  int next_symbol_ = 0;
  std::map<std::pair<Operation, Dims>, Dim> names_;
  std::map<Dim, Dims> broadcast_operands_;
};

}  // namespace bitfold
