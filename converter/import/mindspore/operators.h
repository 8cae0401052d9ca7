#pragma once

#include <span>
#include <string_view>

#include "converter/import/foreign_layer.h"

namespace bitfold::mindspore {

// Lists are separated by spaces.
struct OperatorRow {
  std::string_view types;
  // A name for each operand. From release 2.3 on, more and more attributes come as the last operands, so those are
  // named after the attributes.
  std::string_view operands;
  LayerLowering lower;
};

std::span<const OperatorRow> operator_rows();

}  // namespace bitfold::mindspore
