// One layer of a Paddle program, a MindIR graph or a description, as the function that lowers it sees it.
// These formats give the same setting now as an attribute and now as an operand, under names that change between
// releases. So every accessor takes alternatives, "AxisTensor|axis", and uses the first that the layer has in any form.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "converter/import/builder.h"

namespace bitfold {

// The non-empty pieces between separators.
std::vector<std::string_view> split_words(std::string_view text, char separator = ' ');

// A text, or any number of numbers, which read as reals or as integers however the file stored them.
struct ForeignSetting {
  std::vector<double> reals;
  std::vector<int64_t> integers;
  std::string text;

  void add_real(double value);
  void add_integer(int64_t value);
};
using ForeignSettings = std::map<std::string, ForeignSetting, std::less<>>;

// A value with the type that the file declares for it.
struct ForeignOperand {
  ValueId id = kNoValue;
  DType dtype = DType::F32;
  std::optional<Shape> shape;
};

// What a layer was lowered to: its results in order. Those that only training reads are left off the end.
struct Lowered {
  Lowered(ValueId value) : values{value} {}                      // NOLINT(google-explicit-constructor)
  Lowered(std::vector<ValueId> all) : values(std::move(all)) {}  // NOLINT(google-explicit-constructor)
  std::vector<ValueId> values;
};

struct ForeignLayer {
  Builder& b;
  std::string_view type;
  ForeignSettings settings;
  std::map<std::string, std::vector<ForeignOperand>, std::less<>> operands;  // no list is empty
  std::vector<ForeignOperand> results;                                       // as declared, without ids

  bool has(std::string_view names) const;

  const std::vector<ForeignOperand>& list(std::string_view names) const;
  std::vector<ValueId> inputs(std::string_view names) const;
  ValueId input(std::string_view names) const { return list(names)[0].id; }
  ValueId optional_input(std::string_view names) const;
  DType dtype(std::string_view names) const { return list(names)[0].dtype; }
  const Shape& shape(std::string_view names) const;
  int64_t rank(std::string_view names) const { return std::ssize(shape(names)); }

  // Settings, which must be constant where they are operands. An empty list counts as absent.
  Builder::Ints integers(std::string_view names, Builder::Ints fallback = {}) const;
  std::vector<float> reals(std::string_view names) const;
  int64_t integer(std::string_view names, std::optional<int64_t> fallback = {}) const;
  float real(std::string_view names, std::optional<float> fallback = {}) const;
  bool flag(std::string_view names, bool fallback = false) const { return integer(names, fallback ? 1 : 0) != 0; }
  std::string text(std::string_view names, std::string_view fallback = {}) const;
  // A positive integer that is small enough to multiply by another.
  int64_t count(std::string_view names, std::optional<int64_t> fallback = {}) const;

  // Settings that may be computed as the model runs. The vector is I64, and kNoValue if absent.
  ValueId optional_vector(std::string_view names) const;
  ValueId vector(std::string_view names) const;
  ValueId scalar(std::string_view names, DType dtype, double fallback) const;
  // Whether the accessors for constant settings would succeed.
  bool is_constant(std::string_view names) const;

  ValueId literal(double value, DType dtype) const { return b.constant(Tensor::scalar(value).cast(dtype)); }

 private:
  std::string_view first_present(std::string_view names) const;
  ForeignSetting constant_setting(std::string_view names) const;
};

using LayerLowering = Lowered (*)(const ForeignLayer&);

}  // namespace bitfold
