// Builds a ProgramDesc and its combined parameter file, an operation at a time.
#pragma once

#include <map>
#include <memory>
#include <ostream>
#include <string>
#include <variant>
#include <vector>

#include "converter/export/names.h"
#include "graph/graph.h"

namespace bitfold::paddle {

namespace wire {
class Program;
}

// Paddle 3 takes each result's type from its declaration, so every variable needs its rank at least.
struct Var {
  std::string name;
  DType dtype = DType::F32;
  Shape shape;
};

using AttributeValue = std::variant<bool, int64_t, float, std::string, std::vector<int64_t>, std::vector<float>>;
using AttributeList = std::vector<std::pair<std::string, AttributeValue>>;
using SlotList = std::vector<std::pair<std::string, std::vector<Var>>>;

class ProgramWriter {
 public:
  ProgramWriter();
  ~ProgramWriter();

  UniqueNames names;
  std::string stem;  // what new variables are named after

  Var declare(const Var& variable);
  Var temporary(DType dtype, Shape shape) { return declare({names.take(stem + ".tmp"), dtype, std::move(shape)}); }
  Var parameter(const Constant& values, std::string_view role = "w");

  void feed(const Var& variable);
  void fetch(const Var& variable);
  void add(std::string_view type, const SlotList& inputs, const SlotList& outputs,
           const AttributeList& attributes = {});
  // An operation from the slot X to the slot Out. Returns `out`.
  Var apply(std::string_view type, const Var& x, const Var& out, const AttributeList& attributes = {});

  void write_program(std::ostream& stream) const;
  void write_parameters(std::ostream& stream) const;

 private:
  std::unique_ptr<wire::Program> program_;
  std::map<std::string, Constant> parameters_;  // sorted by name, as the file is
  int64_t feeds_ = 0;
  int64_t fetches_ = 0;
};

}  // namespace bitfold::paddle
