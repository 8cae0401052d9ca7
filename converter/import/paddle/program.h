// A Paddle program in one form, whether it came as a ProgramDesc or as Paddle 3's JSON.
#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "converter/import/foreign_layer.h"
#include "graph/mapped_file.h"

namespace bitfold::paddle {

// Paddle's codes for kinds of variable.
enum VariableKind : int { kDenseTensor = 7, kFeedList = 9, kFetchList = 10, kRawVariable = 17 };

// A release as a ProgramDesc numbers it.
constexpr int64_t release_number(int64_t major, int64_t minor) { return major * 1'000'000 + minor * 1000; }

// Paddle's codes for element types.
std::optional<DType> dtype_of_code(int64_t code);
int code_of(DType dtype);
std::string element_name(int64_t code);
std::optional<int> code_named(std::string_view name);
// The type that values of this element type have in our graphs.
DType computed_dtype(int64_t code);

struct Variable {
  int element = 5;
  std::optional<Shape> shape;
};

// Variables by slot, under ProgramDesc's slot names.
using Slots = std::map<std::string, std::vector<std::string>, std::less<>>;

struct OperatorRow;

struct Operation {
  std::string type;
  const OperatorRow* row = nullptr;  // null for control flow, and for what we cannot run
  Slots inputs;
  Slots outputs;
  ForeignSettings settings;
  std::vector<size_t> blocks;
};

struct ProgramBlock {
  std::vector<Operation> operations;
  std::vector<std::string> results;  // JSON only: what the block yields
};

// A model's input or output.
struct Port {
  std::string name;
  std::string variable;
};

struct Program {
  std::string format;
  int64_t release = 0;               // of the Paddle that wrote it; 0 in the oldest files
  std::vector<ProgramBlock> blocks;  // the main one first
  std::unordered_map<std::string, Variable> variables;
  std::vector<std::string> parameters;  // in the order of a combined parameter file
  std::vector<Port> inputs;
  std::vector<Port> outputs;
};

Program parse_program_desc(const MappedFile& file);
Program parse_pir(const MappedFile& file);

// The tensors of a parameter file, which has no names.
std::vector<Constant> parse_records(const MappedFile& file);

}  // namespace bitfold::paddle
