#include "converter/import/paddle/operators.h"

#include <array>
#include <map>

#include "converter/import/paddle/program.h"

namespace bitfold::paddle {
namespace {

using RowsByType = std::map<std::string_view, const OperatorRow*>;

const RowsByType& rows_by_type(Dialect dialect) {
  static const std::array<RowsByType, 2> tables = [] {
    std::array<RowsByType, 2> both;
    for (const auto rows : {arithmetic_rows(), layer_rows(), tensor_rows(), detection_rows(), quantization_rows()}) {
      for (const OperatorRow& row : rows) {
        for (const std::string_view type : split_words(row.types)) both[0][type] = &row;
        for (const std::string_view type : split_words(row.pir_types)) both[1][type] = &row;
      }
    }
    return both;
  }();
  return tables[dialect == Dialect::Pir ? 1 : 0];
}

}  // namespace

const OperatorRow* find_operator(std::string_view type, Dialect dialect) {
  const auto found = rows_by_type(dialect).find(type);
  return found == rows_by_type(dialect).end() ? nullptr : found->second;
}

bool written_since(const ForeignLayer& layer, int64_t major, int64_t minor) {
  return layer.integer(kReleaseSetting) >= release_number(major, minor);
}

std::vector<std::string> operator_types(Dialect dialect) {
  std::map<std::string_view, const OperatorRow*> rows = rows_by_type(dialect);
  for (const std::string_view type : split_words(dialect == Dialect::Pir ? "if" : "conditional_block select_input")) {
    rows[type] = nullptr;
  }
  std::vector<std::string> types;
  for (const auto& [type, row] : rows) types.emplace_back(type);
  return types;
}

}  // namespace bitfold::paddle
