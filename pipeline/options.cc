#include "pipeline/options.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "evaluation/text.h"
#include "pipeline/parsing.h"
#include "pipeline/recipe.h"

namespace bitfold {
namespace {

using OptionText = std::string_view;
using OptionFolder = const std::filesystem::path&;

constexpr std::array<std::string_view, 6> kCommandNames{"convert", "quantize", "compare", "run", "bench", "inspect"};
enum CommandBit : unsigned { kConvert = 1, kQuantize = 2, kCompare = 4, kRun = 8, kBench = 16, kInspect = 32 };
constexpr unsigned kEveryCommand = 63;
constexpr unsigned kMeasuring = kQuantize | kCompare;
constexpr unsigned kReadingData = kMeasuring | kRun | kBench;
constexpr int64_t kLongestSide = 1 << 16;

std::filesystem::path parse_path(OptionText text, OptionFolder folder) {
  require(!text.empty(), "expected a path, found nothing");
  if (folder.empty()) return text;
  // A manifest that was written on Windows.
  std::string path(text);
  if (std::error_code error; !std::filesystem::exists(folder / path, error)) std::ranges::replace(path, '\\', '/');
  return folder / path;
}

template <auto kField>
void set_path(Job& job, OptionText text, OptionFolder folder) {
  job.*kField = parse_path(text, folder);
}

template <auto kField>
void add_path(Job& job, OptionText text, OptionFolder folder) {
  (job.*kField).push_back(parse_path(text, folder));
}

template <auto kField>
void set_data(Job& job, OptionText text, OptionFolder folder) {
  (job.*kField).path = parse_path(text, folder);
}

template <auto kField>
void add_name(Job& job, OptionText text, OptionFolder) {
  (job.*kField).emplace_back(text);
}

template <auto kField>
void set_flag(Job& job, OptionText text, OptionFolder) {
  job.*kField = parse_flag(text);
}

template <auto kField>
void set_side(Job& job, OptionText text, OptionFolder) {
  job.images.*kField = parse_integer(text, 1, kLongestSide);
}

template <auto kField, int kMin = -1'000'000'000, int kMax = 1'000'000'000>
void set_gate(Job& job, OptionText text, OptionFolder) {
  job.gates.*kField = parse_real(text, kMin, kMax);
}

// The text is checked here, and applied once the recipe's file has been read.
void add_setting(Job& job, std::string_view key, OptionText text) {
  Recipe recipe;
  set_recipe_key(recipe, key, text);
  job.settings.emplace_back(key, text);
}

void set_symmetry(Job& job, bool symmetric, OptionText text) {
  if (!parse_flag(text)) return;
  const std::pair<std::string, std::string> opposite{"symmetric", fmt::to_string(!symmetric)};
  require(std::ranges::count(job.settings, opposite) == 0, "give --symmetric or --asymmetric, not both");
  add_setting(job, "symmetric", fmt::to_string(symmetric));
}

std::array<float, 3> parse_channel_values(OptionText text) {
  const std::vector<std::string> parts = split_text(text, ",; ()[]");
  require(parts.size() == 1 || parts.size() == 3, "expected one value, or three with commas between, found '{}'", text);
  std::array<float, 3> values{};
  for (size_t i = 0; i < 3; ++i) values[i] = static_cast<float>(parse_real(parts[i % parts.size()], -1e9, 1e9));
  return values;
}

void set_deviation(Job& job, OptionText text, OptionFolder) {
  job.images.deviation = parse_channel_values(text);
  require(std::ranges::none_of(job.images.deviation, [](float value) { return std::abs(value) < 1e-20F; }),
          "pixels cannot be divided by 0");
}

// Takes "name=1x3x224x224", and several with commas between.
void add_input_shapes(Job& job, OptionText text, OptionFolder) {
  const size_t first = job.input_shapes.size();
  for (const std::string& part : split_text(text, ",")) {
    const size_t equals = part.rfind('=');
    const bool named = equals != std::string::npos;
    if (named || job.input_shapes.size() == first)
      job.input_shapes.emplace_back(named ? part.substr(0, equals) : "", Shape());
    for (const std::string& dim : split_text(part.substr(equals + 1), "xX[]()")) {
      const bool is_free = dim == "?" || dim == "-1";
      job.input_shapes.back().second.push_back(is_free ? kFreeDim : parse_integer(dim, 0, INT32_MAX));
    }
  }
  require(job.input_shapes.size() > first, "expected a shape such as input=1x3x224x224");
}

void add_task_metric(Job& job, OptionText text, OptionFolder) {
  const size_t choice = parse_choice(text, std::array<std::string_view, 2>{"mask-iou", "cer"});
  (choice == 0 ? job.task.mask_iou : job.task.character_error_rate) = true;
}

constexpr auto kFlag = Option::Arity::Flag;
constexpr auto kOne = Option::Arity::One;
constexpr auto kMany = Option::Arity::Many;
constexpr auto kPositional = Option::Arity::Positional;

constexpr Option kOptions[] = {
    {"model", "MODEL", "A file or folder: ONNX, Paddle, MindSpore, a description, or .bfm", "", kPositional, kEveryCommand & ~kCompare, set_path<&Job::model>},
    {"reference", "MODEL", "The model that is taken to be right", "", kPositional, kCompare, set_path<&Job::model>},
    {"candidate", "MODEL", "The model that is judged", "", kPositional, kCompare, set_path<&Job::candidate>},

    {"output", "OUT", "A .bfm, .onnx, .mnn or .pdmodel file; may repeat", "Output", kMany, kConvert | kQuantize, add_path<&Job::outputs>},
    {"output", "OUT", "A .npz file, or a folder to get one .npz per sample", "Output", kMany, kRun, add_path<&Job::outputs>},
    {"target", "NAME", "The runtime that an output is for, where its format has several; may repeat", "Output", kMany, kConvert | kQuantize, add_name<&Job::targets>},
    {"report", "FILE", "A .json, .html, .md or .xml (JUnit) report; may repeat", "Output", kMany, kMeasuring, add_path<&Job::reports>},
    {"json", "", "Print the result as JSON", "Output", kFlag, kEveryCommand & ~kRun, set_flag<&Job::json>},

    {"checkpoint", "FILE", "Supplies or replaces the weights", "Model", kOne, kEveryCommand, set_path<&Job::checkpoint>},
    {"name-map", "FILE", "Says which of the checkpoint's tensors fills which parameter", "Model", kOne, kEveryCommand, set_path<&Job::name_map>},
    {"input-shape", "NAME=1x3x224x224", "Fixes an input's free dimensions; may repeat", "Model", kMany, kEveryCommand, add_input_shapes},
    {"inputs", "TENSOR,...", "Cuts off what comes before these tensors", "Model", kMany, kEveryCommand, add_name<&Job::cut_inputs>},
    {"outputs", "TENSOR,...", "Cuts off what comes after these tensors", "Model", kMany, kEveryCommand, add_name<&Job::cut_outputs>},

    {"calibration", "DATA", "Samples to fit on: a folder of images, a .npy, a .npz, or a folder of those", "Data", kOne, kQuantize, set_data<&Job::calibration>},
    {"eval", "DATA", "Samples to measure on; by default, a few that are held back from --calibration", "Data", kOne, kQuantize, set_data<&Job::data>},
    {"data", "DATA", "A folder of images, a .npy, a .npz, or a folder of those", "Data", kOne, kCompare | kRun | kBench, set_data<&Job::data>},
    {"labels", "FILE", "Lines of 'file class'; class subfolders need none", "Data", kOne, kMeasuring, set_path<&Job::labels>},
    {"label-offset", "N", "Added to each label: 1 if the model's class 0 is a background", "Data", kOne, kMeasuring,
     [](Job& job, OptionText text, OptionFolder) { job.label_offset = parse_integer(text, -1'000'000, 1'000'000); }},

    {"mean", "M[,M,M]", "Images become (pixel 0..255 - mean) / std, in the model's channel order", "Images", kOne, kReadingData,
     [](Job& job, OptionText text, OptionFolder) { job.images.mean = parse_channel_values(text); }},
    {"std", "S[,S,S]", "See --mean", "Images", kOne, kReadingData, set_deviation},
    {"bgr", "", "The model takes blue, green, red", "Images", kFlag, kReadingData,
     [](Job& job, OptionText text, OptionFolder) { job.images.bgr = parse_flag(text); }},
    {"resize", "SHORT_SIDE", "Resize to this, then crop the centre, instead of stretching", "Images", kOne, kReadingData, set_side<&ImageOptions::short_side>},
    {"letterbox", "", "Keep the aspect ratio and pad, instead of stretching", "Images", kFlag, kReadingData,
     [](Job& job, OptionText text, OptionFolder) { job.images.letterbox = parse_flag(text); }},
    {"letterbox-fill", "0..255", "The padding's grey level (114)", "Images", kOne, kReadingData,
     [](Job& job, OptionText text, OptionFolder) { job.images.letterbox_fill = static_cast<int>(parse_integer(text, 0, 255)); }},
    {"max-side", "N", "For free sizes: shrink larger images to this", "Images", kOne, kReadingData, set_side<&ImageOptions::max_side>},
    {"height", "N", "For free sizes: scale images to this height", "Images", kOne, kReadingData, set_side<&ImageOptions::height>},
    {"multiple-of", "N", "For free sizes: round each side to a multiple of this", "Images", kOne, kReadingData, set_side<&ImageOptions::multiple_of>},

    {"mode", "MODE", "static (the default with data), hybrid (without) or weight-only", "Precision", kOne, kQuantize,
     [](Job& job, OptionText text, OptionFolder) { add_setting(job, "mode", text); }},
    {"bits", "2..8|auto", "The weights' width (8); auto chooses one per layer to meet the gates", "Precision", kOne, kQuantize,
     [](Job& job, OptionText text, OptionFolder) { add_setting(job, "bits", text); }},
    {"block", "N", "Input channels per scale; 0 gives each output channel one, as is the default outside transformers", "Precision", kOne, kQuantize,
     [](Job& job, OptionText text, OptionFolder) { add_setting(job, "block", text); }},
    {"symmetric", "", "Weights have a scale alone", "Precision", kFlag, kQuantize,
     [](Job& job, OptionText text, OptionFolder) { set_symmetry(job, true, text); }},
    {"asymmetric", "", "Weights have a scale and an offset", "Precision", kFlag, kQuantize,
     [](Job& job, OptionText text, OptionFolder) { set_symmetry(job, false, text); }},
    {"effort", "LEVEL", "fast, default or max", "Precision", kOne, kQuantize,
     [](Job& job, OptionText text, OptionFolder) { add_setting(job, "effort", text); }},
    {"round-to-nearest", "", "The plain baseline: no refit, and no correction of errors", "Precision", kFlag, kQuantize,
     [](Job& job, OptionText text, OptionFolder) { add_setting(job, "round_to_nearest", text); }},
    {"calibration-method", "METHOD", "least-squares, min-max, percentile or kl; by default, the target decides", "Precision", kOne, kQuantize,
     [](Job& job, OptionText text, OptionFolder) { add_setting(job, "calibration", text); }},
    {"samples", "N", "Fit on at most this many samples; by default --effort decides", "Precision", kOne, kQuantize,
     [](Job& job, OptionText text, OptionFolder) { add_setting(job, "samples", text); }},
    {"recipe", "FILE.json", "Settings for the model and its layers; the options above overrule the model's", "Precision", kOne, kQuantize, set_path<&Job::recipe>},
    {"save-recipe", "FILE.json", "Write the settings that were used or chosen", "Precision", kOne, kQuantize, set_path<&Job::save_recipe>},
    {"ranges", "FILE.json", "Use these activation ranges instead of calibrating them", "Precision", kOne, kQuantize, set_path<&Job::ranges>},
    {"save-ranges", "FILE.json", "Write the activation ranges", "Precision", kOne, kQuantize, set_path<&Job::save_ranges>},

    {"max-top1-drop", "POINTS", "The most top-1 accuracy to lose; needs labels", "Gates", kOne, kMeasuring, set_gate<&Gates::max_top1_drop, -100, 100>},
    {"min-agreement", "FRACTION", "The least share of cases in which both models pick one class", "Gates", kOne, kMeasuring, set_gate<&Gates::min_agreement, 0, 1>},
    {"min-cosine", "X", "The least cosine similarity", "Gates", kOne, kMeasuring, set_gate<&Gates::min_cosine, -1, 1>},
    {"min-sqnr", "DB", "The least ratio of signal to noise", "Gates", kOne, kMeasuring, set_gate<&Gates::min_sqnr>},
    {"max-kl", "X", "The largest mean KL divergence, per sample or token", "Gates", kOne, kMeasuring, set_gate<&Gates::max_kl, 0>},
    {"max-perplexity-rise", "PERCENT", "For language models", "Gates", kOne, kMeasuring, set_gate<&Gates::max_perplexity_rise>},
    {"min-mask-iou", "FRACTION", "The least overlap of the two models' masks", "Gates", kOne, kMeasuring, set_gate<&Gates::min_mask_iou, 0, 1>},
    {"max-cer", "FRACTION", "The largest share of characters to change in CTC text", "Gates", kOne, kMeasuring, set_gate<&Gates::max_cer, 0>},
    {"min-metric", "X", "The least figure from --metric-command", "Gates", kOne, kMeasuring, set_gate<&Gates::min_metric>},
    {"max-metric", "X", "The largest figure from --metric-command", "Gates", kOne, kMeasuring, set_gate<&Gates::max_metric>},
    {"max-size", "BYTES", "The largest model, such as 3500000 or 3.5MB", "Gates", kOne, kMeasuring,
     [](Job& job, OptionText text, OptionFolder) { job.gates.max_size = parse_size(text); }},
    {"baseline", "REPORT.json", "Fail on a size or an error that has grown since this report", "Gates", kOne, kMeasuring, set_path<&Job::baseline>},
    {"baseline-tolerance", "FRACTION", "By how much each may grow (0.1)", "Gates", kOne, kMeasuring,
     [](Job& job, OptionText text, OptionFolder) { job.baseline_tolerance = parse_real(text, 0, 1000); }},

    {"metric", "mask-iou|cer", "Report this without gating on it; may repeat", "Task metrics", kMany, kMeasuring, add_task_metric},
    {"metric-output", "NAME", "The output that holds the classes, the mask or the text", "Task metrics", kOne, kMeasuring,
     [](Job& job, OptionText text, OptionFolder) { job.task.output = text; }},
    {"mask-threshold", "X", "A mask is where the output passes this (0.5)", "Task metrics", kOne, kMeasuring,
     [](Job& job, OptionText text, OptionFolder) { job.task.mask_threshold = parse_real(text, -1e9, 1e9); }},
    {"ctc-blank", "CLASS", "The blank class (0); -1 is the last", "Task metrics", kOne, kMeasuring,
     [](Job& job, OptionText text, OptionFolder) { job.task.ctc_blank = parse_integer(text, INT32_MIN, INT32_MAX); }},
    {"metric-command", "COMMAND", "Is given two folders with each model's outputs, and prints a number", "Task metrics", kOne, kMeasuring,
     [](Job& job, OptionText text, OptionFolder folder) {
       job.metric_command = text;
       job.metric_folder = folder;
     }},

    {"profile", "", "Also give each layer's time and rate", "Timing", kFlag, kBench, set_flag<&Job::profile>},
    {"seconds", "S", "How long to measure for (1)", "Timing", kOne, kBench,
     [](Job& job, OptionText text, OptionFolder) { job.seconds = parse_real(text, 0, 3600); }},
    {"runs", "N", "Time this many runs instead", "Timing", kOne, kBench,
     [](Job& job, OptionText text, OptionFolder) { job.runs = parse_integer(text, 1, 10'000'000); }},

    {"memory-limit", "BYTES", "Memory to use beyond the model's (2GiB)", "General", kOne, kMeasuring,
     [](Job& job, OptionText text, OptionFolder) { job.memory_limit = parse_size(text); }},
    {"threads", "N", "By default, one per core", "General", kOne, kEveryCommand,
     [](Job& job, OptionText text, OptionFolder) { job.threads = static_cast<int>(parse_integer(text, 0, 4096)); }},
    {"quiet", "", "Print results and errors only", "General", kFlag, kEveryCommand, set_flag<&Job::quiet>},
};

const Option& known_option(Command command, std::string_view name) {
  if (const Option* option = find_option(command, name)) return *option;
  std::vector<std::string_view> names;
  for (const Option& option : kOptions) {
    if (option.belongs_to(command)) names.push_back(option.name);
  }
  fail("`{}` has no option '{}'{}", to_string(command), name, suggest_nearest(name, names));
}

// A list's items with commas between.
std::string option_text(const JsonValue& value) {
  require(value.kind != JsonValue::Kind::Object, "expected a value or a list, found an object");
  if (value.kind != JsonValue::Kind::Array) return value.text;
  std::vector<std::string> parts;
  for (const JsonValue& item : value.children)
    parts.push_back(item.kind == JsonValue::Kind::Null ? "?" : option_text(item));
  return fmt::to_string(fmt::join(parts, ","));
}

void apply_option(Job& job, const Option& option, std::string_view text, OptionFolder folder) {
  option.apply(job, text, folder);
  job.given.emplace_back(option.name, text);
}

}  // namespace

std::span<const Option> all_options() { return kOptions; }

const Option* find_option(Command command, std::string_view name) {
  std::string dashed(name);
  std::ranges::replace(dashed, '_', '-');
  const auto found = std::ranges::find_if(
      kOptions, [&](const Option& option) { return option.name == dashed && option.belongs_to(command); });
  return found == std::end(kOptions) ? nullptr : found;
}

std::string_view to_string(Command command) { return kCommandNames[static_cast<size_t>(command)]; }

Command parse_command(std::string_view name) { return static_cast<Command>(parse_choice(name, kCommandNames)); }

void set_option(Job& job, std::string_view name, std::string_view text, const std::filesystem::path& folder) {
  const Option& option = known_option(job.command, name);
  in_context(fmt::format("{}{}", option.arity == kPositional ? "the " : "--", option.name),
             [&] { apply_option(job, option, text, folder); });
}

void set_option(Job& job, const JsonValue& member, const std::filesystem::path& folder) {
  if (member.key == "$schema") return;
  in_context(member.where(), [&] {
    const Option& option = known_option(job.command, member.key);
    const bool is_object = member.kind == JsonValue::Kind::Object;
    if (member.kind == JsonValue::Kind::Null) return;
    if (is_object && option.name == "recipe") {
      parse_recipe(member);
      job.recipe_json = member.dump();
      job.given.emplace_back(option.name, job.recipe_json);
    } else if (is_object && option.name == "input-shape") {
      for (const JsonValue& shape : member.children)
        apply_option(job, option, shape.key + "=" + option_text(shape), folder);
    } else if (option.arity == kMany && !member.children.empty() &&
               member.children[0].kind == JsonValue::Kind::String && !is_object) {
      for (const JsonValue& item : member.children) apply_option(job, option, option_text(item), folder);
    } else if (option.arity != kMany || member.kind != JsonValue::Kind::Array || !member.children.empty()) {
      apply_option(job, option, option_text(member), folder);
    }
  });
}

Job job_from_json(Command command, const JsonValue& object, const std::filesystem::path& folder) {
  Job job{.command = command};
  for (const JsonValue& member : object.as_object()) set_option(job, member, folder);
  return job;
}

}  // namespace bitfold
