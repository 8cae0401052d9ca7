#include "converter/import/paddle/paddle.h"

#include <algorithm>
#include <set>

#include "converter/import/paddle/operators.h"
#include "converter/import/paddle/translate.h"

namespace bitfold {
namespace paddle {
namespace {

namespace fs = std::filesystem;

constexpr size_t kOpeningBytes = 256;

bool is_program_desc_name(const fs::path& path) {
  return extension_of(path) == ".pdmodel" || path.filename() == "__model__" || path.filename() == "model";
}

// The first block opens the file, and opens with its index, 0, and its parent.
bool is_program_desc(const ModelFile& file) {
  using namespace std::string_view_literals;
  const std::string_view opening = file.contents.text().substr(0, 9);
  return opening.starts_with('\x0a') && opening.find("\x08\x00\x10"sv) != std::string_view::npos;
}

bool is_pir_text(std::string_view text) {
  return text.substr(0, kOpeningBytes).find("\"base_code\"") != std::string_view::npos;
}

bool is_file(const fs::path& path) {
  std::error_code error;
  return fs::is_regular_file(path, error);
}

bool is_pir_file(const fs::path& path) {
  return extension_of(path) == ".json" && is_file(path) && is_pir_text(MappedFile(path).text());
}

// One that is cut off before its header still has its parameters beside it.
bool is_pir_name(const fs::path& path) {
  const auto has_sibling = [&](const char* extension) { return is_file(fs::path(path).replace_extension(extension)); };
  return is_pir_file(path) || (extension_of(path) == ".json" && has_sibling(".pdiparams") && !has_sibling(".pdmodel"));
}

Program parse_program(const MappedFile& file) {
  return is_pir_text(file.text()) ? parse_pir(file) : parse_program_desc(file);
}

// One combined file, or one file for each of the program's parameters, or none.
struct ParameterFiles {
  std::vector<fs::path> paths;
  bool combined = false;
};

ParameterFiles find_parameter_files(const fs::path& main_file, const Program& program) {
  const std::string own_name = fs::path(main_file).replace_extension(".pdiparams").filename().string();
  for (const std::string& name : std::vector<std::string>{own_name, "__params__", "params", "weights"}) {
    if (is_file(main_file.parent_path() / name) && !std::ranges::binary_search(program.parameters, name)) {
      return {{confined_path(main_file, name)}, true};
    }
  }
  ParameterFiles files;
  // Names such as "/block/weight" can only have been saved in a combined file.
  if (std::ranges::any_of(program.parameters, [](const std::string& name) { return name.starts_with('/'); }))
    return files;
  for (const std::string& name : program.parameters) files.paths.push_back(confined_path(main_file, name));
  if (std::ranges::none_of(files.paths, is_file)) files.paths.clear();
  return files;
}

// Quantizers replace weights with integers and leave their declarations alone, so only shapes are compared.
void check_records(const Program& program, size_t first, const std::vector<Constant>& records, size_t expected_count) {
  require(records.size() == expected_count,
          "it holds {} tensors where the program needs {}; it may be cut off, or belong to another model",
          records.size(), expected_count);
  for (size_t i = 0; i < records.size(); ++i) {
    const std::string& name = program.parameters[first + i];
    const std::optional<Shape>& declared = program.variables.at(name).shape;
    if (!declared || !is_fixed(*declared) || *declared == records[i].shape()) continue;
    require(element_count(*declared) == 1 && records[i].size() == 1,
            "'{}' has shape {} here and {} in the program; the file may belong to another model", name,
            to_string(records[i].shape()), to_string(*declared));
  }
}

Constant missing_parameter(const Variable& variable) {
  const bool is_sized = variable.shape && is_fixed(*variable.shape);
  return Constant::missing(dtype_of_code(variable.element).value_or(DType::F32), is_sized ? *variable.shape : Shape{0});
}

std::vector<Constant> load_parameters(const ParameterFiles& files, const Program& program) {
  std::vector<Constant> parameters;
  for (const fs::path& path : files.paths) {
    in_model_context(path.filename().string(), [&] {
      const std::vector<Constant> records = parse_records(MappedFile(path));
      check_records(program, parameters.size(), records, files.combined ? program.parameters.size() : 1);
      parameters.insert(parameters.end(), records.begin(), records.end());
    });
  }
  while (parameters.size() < program.parameters.size()) {
    parameters.push_back(missing_parameter(program.variables.at(program.parameters[parameters.size()])));
  }
  return parameters;
}

Graph read_program(const ModelFile& file, const ReadOptions& options) {
  const Program program = parse_program(file.contents);
  return translate(program, load_parameters(find_parameter_files(file.path, program), program),
                   Builder(options.on_parameter));
}

ModelListing list_program(const ModelFile& file) {
  const Program program = parse_program(file.contents);
  const auto listed = [&](const std::string& name, const std::string& variable_name) {
    const auto variable = program.variables.find(variable_name);
    if (variable == program.variables.end()) return ListedTensor{.name = name};
    return ListedTensor{name, element_name(variable->second.element), variable->second.shape};
  };
  ModelListing listing{.format = program.format};
  for (const Port& port : program.inputs) listing.inputs.push_back(listed(port.name, port.variable));
  for (const Port& port : program.outputs) listing.outputs.push_back(listed(port.name, port.variable));
  for (const std::string& name : program.parameters) listing.parameters.push_back(listed(name, name));
  for (const ProgramBlock& block : program.blocks) {
    for (const Operation& operation : block.operations) ++listing.operators[operation.type];
  }
  return listing;
}

std::vector<fs::path> program_side_files(const ModelFile& file) {
  return find_parameter_files(file.path, parse_program(file.contents)).paths;
}

// The file is sorted by name; the program tells the order of the layers, and which matrices are [in, out].
void arrange_by_use(const Program& program, std::vector<CheckpointEntry>& entries) {
  std::unordered_map<std::string, size_t> first_use;
  std::set<std::string> right_factors;
  for (const Operation& operation : program.blocks[0].operations) {
    for (const auto& [slot, names] : operation.inputs) {
      for (const std::string& name : names) first_use.emplace(name, first_use.size());
      if (slot == "Y" && (operation.type == "mul" || operation.type.starts_with("matmul")))
        right_factors.insert(names[0]);
    }
  }
  for (CheckpointEntry& entry : entries) {
    first_use.emplace(entry.name, first_use.size());
    if (right_factors.contains(entry.name)) entry.layout = MatrixLayout::InputsFirst;
  }
  std::ranges::sort(entries, {}, [&](const CheckpointEntry& entry) { return first_use.at(entry.name); });
}

}  // namespace
}  // namespace paddle

const Importer& paddle_importer() {
  static const Importer importer{.format = "Paddle",
                                 .is_main_file = paddle::is_program_desc_name,
                                 .recognizes = paddle::is_program_desc,
                                 .read = paddle::read_program,
                                 .list = paddle::list_program,
                                 .side_files = paddle::program_side_files,
                                 .operators = [] { return operator_types(paddle::Dialect::ProgramDesc); }};
  return importer;
}

const Importer& paddle_pir_importer() {
  static const Importer importer{
      .format = "Paddle PIR",
      .is_main_file = paddle::is_pir_name,
      .recognizes = [](const ModelFile& file) { return paddle::is_pir_text(file.contents.text()); },
      .read = paddle::read_program,
      .list = paddle::list_program,
      .side_files = paddle::program_side_files,
      .operators = [] { return operator_types(paddle::Dialect::Pir); }};
  return importer;
}

std::filesystem::path paddle_program_beside(const std::filesystem::path& parameter_file) {
  std::filesystem::path path = parameter_file;
  if (paddle::is_file(path.replace_extension(".pdmodel")) || paddle::is_pir_file(path.replace_extension(".json"))) {
    return path;
  }
  return paddle::is_file(path.replace_filename("__model__")) ? path : std::filesystem::path();
}

Checkpoint read_paddle_parameters(const MappedFile& file, const std::filesystem::path& program_file) {
  Checkpoint checkpoint{.format = "Paddle parameters", .in_layer_order = !program_file.empty()};
  const std::vector<Constant> records = paddle::parse_records(file);
  for (const Constant& record : records)
    checkpoint.entries.push_back({std::to_string(checkpoint.entries.size()), record});
  if (program_file.empty()) return checkpoint;

  const paddle::Program program =
      in_context(program_file.string(), [&] { return paddle::parse_program(MappedFile(program_file)); });
  paddle::check_records(program, 0, records, program.parameters.size());
  for (size_t i = 0; i < records.size(); ++i) checkpoint.entries[i].name = program.parameters[i];
  paddle::arrange_by_use(program, checkpoint.entries);
  return checkpoint;
}

}  // namespace bitfold
