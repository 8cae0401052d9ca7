#include "fuzz/targets.h"

#include <cstdlib>
#include <functional>
#include <map>

#include "converter/converter.h"
#include "converter/numpy.h"
#include "encoder/bfm.h"
#include "encoder/idst.h"
#include "evaluation/image.h"
#include "evaluation/labels.h"
#include "graph/error.h"
#include "passes/passes.h"
#include "pipeline/batch.h"
#include "pipeline/recipe.h"
#include "runtime_min/session.h"
#include "runtime_min/threads.h"
#include "tests/support/scratch_folder.h"

// A few bytes may rightly describe tensors of gigabytes. Refusing those here, as a small machine would, keeps runs
// quick. Only tensors are allocated with an alignment, so any other large allocation is still a finding.
void* operator new(size_t bytes, std::align_val_t alignment) {
  void* memory = nullptr;
  if (bytes > (size_t{1} << 23) || posix_memalign(&memory, static_cast<size_t>(alignment), bytes) != 0) {
    throw std::bad_alloc();
  }
  return memory;
}
void operator delete(void* memory, std::align_val_t) noexcept { std::free(memory); }
void operator delete(void* memory, size_t, std::align_val_t) noexcept { std::free(memory); }

namespace bitfold {
namespace {

// Between the two files of an input, such as a graph and its weights. fuzz/seeds.py writes it.
constexpr std::string_view kNextFile = "\n--next file--\n";

std::filesystem::path scratch_file(const char* name, std::string_view contents) {
  static const test::ScratchFolder folder;
  std::filesystem::remove(folder / name);
  return folder.write(name, std::string(contents));
}

std::pair<std::filesystem::path, std::filesystem::path> scratch_files(const char* first, const char* second,
                                                                      std::string_view input) {
  const size_t split = std::min(input.find(kNextFile), input.size());
  return {scratch_file(first, input.substr(0, split)),
          scratch_file(second, input.substr(std::min(split + kNextFile.size(), input.size())))};
}

void allow_refusal(const std::function<void()>& read) {
  try {
    read();
  } catch (const InputError&) {
    // The right answer to bad input.
  } catch (const std::bad_alloc&) {
    // From operator new, above.
  }
}

void run_on_ones(Graph graph) {
  const Session session(std::move(graph));
  std::vector<Tensor> inputs;
  for (const ValueId id : session.graph().inputs) {
    const Value& value = session.graph().values[id];
    Shape shape = value.shape.value_or(Shape{1});
    std::ranges::replace(shape, kFreeDim, 4);
    const Tensor ones(DType::U8, shape);
    std::ranges::fill(ones.values<uint8_t>(), 1);
    inputs.push_back(ones.cast(value.dtype));
  }
  session.run(inputs);
}

void import_and_run(const std::filesystem::path& path, const ReadOptions& options = {}) {
  allow_refusal([&] { list_model(path); });
  Graph graph = read_model(path, options);
  model_files(path);
  optimize(graph, native_target());
  run_on_ones(std::move(graph));
}

// Rows, channels, taps, block and flags, a byte each, then the stream.
void fuzz_idst(std::string_view input) {
  require(input.size() > 5, "too short");
  const auto byte = [&](size_t index) { return static_cast<uint8_t>(input[index]); };
  PackedWeights weights;
  weights.shape = {byte(0) + 1, byte(1) + 1, byte(2) % 9 + 1};
  weights.block = byte(3);
  weights.bits = byte(4) & 15;
  weights.sparse = (byte(4) & 16) != 0;
  weights.scales.assign(static_cast<size_t>(weights.rows() * weights.blocks()), 1);
  weights.stream = Tensor::copy_of(DType::U8, {std::ssize(input) - 5}, std::as_bytes(std::span(input.substr(5))));
  validate(weights);
  unpack(weights);
}

void fuzz_checkpoint(std::string_view input) {
  const auto [model, checkpoint] = scratch_files("model.json", "weights.ckpt", input);
  list_model(checkpoint);
  import_and_run(model, {.checkpoint = checkpoint});
}

void fuzz_numpy(std::string_view input) {
  for (const NumpyArray& array : read_numpy(scratch_file("arrays.npz", input))) {
    const Tensor whole = array.whole.load();
    if (whole.rank() > 0 && whole.shape()[0] > 0) array.row(whole.shape()[0] - 1);
  }
}

// Each of these files is also tried as each of the others, as happens when a user mixes them up.
void fuzz_settings(std::string_view input) {
  const std::filesystem::path path = scratch_file("settings.json", input);
  allow_refusal([&] { read_labels(path, MemorySamples(std::vector<std::vector<Tensor>>(3))); });
  const auto json = read_json_file(path);
  allow_refusal([&] { parse_recipe(json); });
  allow_refusal([&] { parse_ranges(json); });
  allow_refusal([&] { read_manifest(path); });
  read_report_figures(path);
}

using FuzzTarget = void (*)(std::string_view input);

const std::map<std::string_view, FuzzTarget> kFuzzTargets = {
    {"bfm", [](std::string_view input) { run_on_ones(read_bfm(MappedFile::copy_of(input))); }},
    {"checkpoint", fuzz_checkpoint},
    {"description", [](std::string_view input) { import_and_run(scratch_file("model.json", input)); }},
    {"idst", fuzz_idst},
    {"image", [](std::string_view input) { resize_image(decode_image(std::as_bytes(std::span(input)), 3), 9, 7); }},
    {"mindir", [](std::string_view input) { import_and_run(scratch_file("model.mindir", input)); }},
    {"numpy", fuzz_numpy},
    {"onnx", [](std::string_view input) { import_and_run(scratch_files("model.onnx", "data", input).first); }},
    {"paddle", [](std::string_view input) { import_and_run(scratch_files("m.pdmodel", "m.pdiparams", input).first); }},
    {"pir", [](std::string_view input) { import_and_run(scratch_files("m.json", "m.pdiparams", input).first); }},
    {"settings", fuzz_settings},
};

}  // namespace

void fuzz(std::string_view target, std::string_view input) {
  const auto found = kFuzzTargets.find(target);
  if (found == kFuzzTargets.end()) {
    std::string names;
    for (const auto& [name, function] : kFuzzTargets) names += fmt::format(" {}", name);
    throw std::invalid_argument(fmt::format("there is no fuzz target '{}'; there are:{}", target, names));
  }
  set_thread_count(1);
  allow_refusal([&] { found->second(input); });
}

}  // namespace bitfold
