// Decides which of a checkpoint's tensors fills which parameter, from names, kinds, order and shapes alone.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "converter/import/checkpoint/checkpoint.h"

namespace bitfold {

enum class ParameterKind : uint8_t { Other, Weight, Bias, Gamma, Beta, Mean, Variance, Range };

// A tensor on either side of the match. A pair of minq and maxq is one Range, named for the path that they share.
struct Parameter {
  std::string name;
  Shape shape;
  ParameterKind kind = ParameterKind::Other;
  MatrixLayout layout = MatrixLayout::Unknown;
};

// "a.b" for "a.b.weight".
std::string_view layer_of(std::string_view name);

// Sets the kind of each parameter whose name ends in a suffix that some framework uses.
void assign_kinds(std::vector<Parameter>& parameters);

// What the user says about the match.
struct NameMap {
  // By parameter: the checkpoint's tensor, or none to keep the model's own values.
  std::map<std::string, std::optional<std::string>> sources;
  std::vector<std::string> ignored;  // tensors of the checkpoint, or with a final `*` the start of their names

  bool ignores(std::string_view name) const;
};

NameMap read_name_map(const std::filesystem::path& path);

struct Match {
  size_t parameter = 0;
  size_t entry = 0;
  std::string_view reason;  // "name map", "name" or "order"
  bool transposed = false;
};

// Both lists are in layer order, `entries` only if `ordered`. Fails unless every parameter of a known kind is filled
// or kept, and every entry but a scalar is used. The result is in the order of the parameters.
std::vector<Match> match_parameters(const std::vector<Parameter>& parameters, const std::vector<Parameter>& entries,
                                    bool ordered, const NameMap& map);

// The first few names, for a message.
std::string some_names(const std::vector<std::string>& names);

}  // namespace bitfold
