#include "pipeline/job_files.h"

#include <fmt/format.h>

#include <algorithm>
#include <set>
#include <sstream>

#include "converter/converter.h"
#include "converter/export/export.h"
#include "converter/export/lowering.h"
#include "converter/output_files.h"
#include "encoder/bfm.h"
#include "evaluation/data_files.h"
#include "evaluation/text.h"
#include "passes/passes.h"
#include "pipeline/options.h"

namespace bitfold {
namespace {

namespace fs = std::filesystem;

// A list may have commas between its names, and a name may hold commas of its own.
std::vector<std::string> tensor_names(const Graph& graph, const std::vector<std::string>& lists) {
  std::vector<std::string> names;
  for (const std::string& list : lists) {
    for (const std::string& name : split_text(list, graph.find(list) == kNoValue ? "," : "")) names.push_back(name);
  }
  return names;
}

Graph read_and_cut(const Job& job, const fs::path& path, ReadOptions options) {
  options.log = [&](const std::string& line) { tell(job, line); };
  options.outputs = job.cut_outputs;
  Graph graph = read_model(path, options);
  in_context(path.string(), [&] {
    // A shape may be for an input of the whole model, or for one that the cut makes.
    const auto is_input = [&](const std::string& name) {
      return name.empty() ? job.cut_inputs.empty() : std::ranges::count(graph.inputs, graph.find(name)) > 0;
    };
    std::vector<std::pair<std::string, Shape>> later;
    for (const auto& [name, shape] : job.input_shapes) {
      if (is_input(name)) {
        set_input_shape(graph, name, shape);
      } else {
        later.emplace_back(name, shape);
      }
    }
    cut(graph, tensor_names(graph, job.cut_inputs), tensor_names(graph, job.cut_outputs));
    for (const auto& [name, shape] : later) set_input_shape(graph, name, shape);
  });
  return graph;
}

// Such as a float .bfm, which has fused more than another runtime can. It would round where the quantizer had not.
bool is_fused_float_model(const Graph& graph) {
  return std::ranges::none_of(graph.values, [](const Value& value) { return value.packed || value.quantization; }) &&
         std::ranges::any_of(graph.nodes, [](const Node& node) { return node.as<op::ConvT>() && !is_bare_conv(node); });
}

void append_paths(std::vector<fs::path>& paths, const std::vector<fs::path>& more) {
  std::ranges::copy_if(more, std::back_inserter(paths), [](const fs::path& path) { return !path.empty(); });
}

// A checkpoint may be a folder.
std::vector<fs::path> files_under(const fs::path& path) {
  if (std::error_code error; !fs::is_directory(path, error)) return {path};
  std::vector<fs::path> files;
  for (const auto& entry : fs::directory_iterator(path)) {
    if (entry.is_regular_file()) files.push_back(entry.path());
  }
  std::sort(files.begin(), files.end());
  return files;
}

}  // namespace

Graph read_job_model(const Job& job) { return read_and_cut(job, job.model, {job.checkpoint, job.name_map}); }

Graph ready_to_run(Graph graph, const fs::path& path) {
  in_context(path.string(), [&] {
    if (fs::is_directory(path) || !is_bfm(MappedFile(path).text())) optimize(graph, native_target());
  });
  return graph;
}

Graph load_model(const Job& job) { return ready_to_run(read_job_model(job), job.model); }

Graph load_candidate(const Job& job) { return ready_to_run(read_and_cut(job, job.candidate, {}), job.candidate); }

Session open_session(const Job& job) {
  Graph graph = load_model(job);
  return in_context(job.model.string(), [&] { return Session(std::move(graph)); });
}

Graph optimized_for(const Job& job, Graph graph, const Target& target) {
  in_context(job.model.string(), [&] {
    if (target != native_target() && is_fused_float_model(graph)) {
      annotate_types(graph);
      graph = lower(std::move(graph),
                    [](const Graph&, const Node& node) { return !node.as<op::ConvT>() || is_bare_conv(node); });
    }
    optimize(graph, target);
  });
  return graph;
}

std::vector<fs::path> files_of_model(const fs::path& model, const fs::path& checkpoint) {
  std::vector<fs::path> files = model_files(model);
  for (const fs::path& file : files_under(checkpoint)) {
    if (!file.empty() && std::ranges::count(files, file) == 0) files.push_back(file);
  }
  return files;
}

ModelFacts model_facts(const fs::path& model, const fs::path& checkpoint) {
  ModelFacts facts{.path = model.string()};
  for (const fs::path& file : files_of_model(model, checkpoint)) {
    std::error_code missing;
    const uint64_t bytes = fs::file_size(file, missing);
    if (!missing) facts.bytes += bytes;
  }
  return facts;
}

std::vector<const Target*> output_targets(const Job& job) {
  std::vector<const Target*> targets;
  std::set<std::string> used;
  for (const fs::path& output : job.outputs) {
    std::vector<const Target*> named;
    for (const std::string& name : job.targets) {
      const Target& target = target_for(output, name);
      if (lower_case(target.name) == lower_case(name)) named.push_back(&target);
    }
    // Several targets of one format go to its outputs in order.
    const auto same_format = [&](const fs::path& other) { return extension_of(other) == extension_of(output); };
    const auto place = static_cast<size_t>(std::count_if(job.outputs.data(), &output, same_format));
    targets.push_back(named.empty() ? &target_for(output) : named[std::min(place, named.size() - 1)]);
    used.insert(lower_case(targets.back()->name));
  }
  for (const std::string& name : job.targets) {
    require(used.contains(lower_case(name)), "--target {} has no output of its own in the format that it reads", name);
  }
  return targets;
}

std::vector<fs::path> job_inputs(const Job& job) {
  std::vector<fs::path> paths = files_of_model(job.model, job.checkpoint);
  if (!job.candidate.empty()) append_paths(paths, model_files(job.candidate));
  append_paths(paths, {job.name_map, job.labels, job.recipe, job.ranges, job.baseline});
  for (const Data* data : {&job.calibration, &job.data}) {
    if (!data->path.empty()) append_paths(paths, list_data(data->path).files);
  }
  return paths;
}

std::vector<fs::path> job_outputs(const Job& job) {
  std::vector<fs::path> paths = job.outputs;
  append_paths(paths, job.reports);
  append_paths(paths, {job.save_recipe, job.save_ranges});
  return paths;
}

std::vector<fs::path> check_job_outputs(const Job& job) {
  for (const fs::path& report : job.reports) check_report_path(report);
  std::vector<fs::path> inputs = job_inputs(job);
  std::set<fs::path> seen;
  for (const fs::path& path : job_outputs(job)) {
    check_destination(path, inputs);
    require(seen.insert(fs::weakly_canonical(fs::absolute(path))).second, "{}: is given twice as an output",
            path.string());
  }
  return inputs;
}

CandidateReport write_output(const Job& job, const Graph& graph, const fs::path& path, const Target& target,
                             OutputFiles& files) {
  const uint64_t before = files.size();
  in_context(job.model.string(), [&] { write_model(graph, path, target, files); });
  return {{.path = path.string(), .bytes = files.size() - before}, target.name};
}

void tell(const Job& job, const std::string& message) {
  if (job.listener.message && !job.quiet) job.listener.message(message);
}

void show_progress(const Job& job, std::string_view stage, size_t done, size_t total) {
  if (job.listener.progress) job.listener.progress(stage, done, total);
}

std::vector<std::string> sample_file_names(const SampleSource& samples) {
  constexpr size_t kLongestStem = 200;
  const size_t digits = std::max<size_t>(5, std::to_string(samples.size()).size());
  std::vector<std::string> names;
  for (size_t index = 0; index < samples.size(); ++index) {
    std::string name = samples.name(index);
    const size_t bracket = name.ends_with(']') ? name.rfind('[') : std::string::npos;
    const std::string row = bracket == std::string::npos
                                ? ""
                                : fmt::format("_{:0>{}}", name.substr(bracket + 1, name.size() - bracket - 2), digits);
    name = fs::path(name.substr(0, bracket)).replace_extension().string();
    std::ranges::replace(name, '/', '_');
    names.push_back((name.size() > kLongestStem ? fmt::format("{:0{}}", index, digits) : name + row) + ".npz");
  }
  if (std::ranges::adjacent_find(names, std::greater_equal()) == names.end()) return names;
  for (size_t index = 0; index < names.size(); ++index)
    names[index] = fmt::format("{:0{}}_{}", index, digits, names[index]);
  return names;
}

std::string npz_of(const NamedSample& sample) {
  std::ostringstream bytes;
  write_npz(sample, bytes);
  return std::move(bytes).str();
}

std::vector<std::string> unused_image_options(const Job& job) {
  std::vector<std::string> names;
  for (const auto& [name, text] : job.given) {
    const Option* option = find_option(job.command, name);
    if (option != nullptr && option->group == "Images") names.push_back("--" + name);
  }
  const bool has_data = !job.data.empty() || !job.calibration.empty();
  if (names.empty() || !has_data || holds_images(job.calibration) || holds_images(job.data)) return {};
  return {fmt::format("only images use {}; arrays go into the model as they are", fmt::join(names, ", "))};
}

}  // namespace bitfold
