// schemas/report.schema.json describes this format. Later releases may add keys, and never change one's meaning.
#include "evaluation/report_json.h"

#include <array>

#include "graph/error.h"

namespace bitfold {
namespace {

constexpr int kReportVersion = 1;

template <class Owner>
using FigureKey = std::pair<std::string_view, std::optional<double> Owner::*>;

constexpr std::array<FigureKey<OutputMetrics>, 4> kOutputFigures{{{"cosine", &OutputMetrics::cosine},
                                                                  {"sqnr", &OutputMetrics::sqnr},
                                                                  {"kl", &OutputMetrics::kl},
                                                                  {"agreement", &OutputMetrics::agreement}}};
constexpr std::array<FigureKey<Comparison>, 3> kTaskFigures{
    {{"mask_iou", &Comparison::mask_iou},
     {"character_error_rate", &Comparison::character_error_rate},
     {"user_metric", &Comparison::user_metric}}};

JsonObject pair_to_json(const FigurePair& pair) {
  return std::move(JsonObject().add("reference", pair.reference).add("candidate", pair.candidate));
}

JsonValue accuracy_to_json(const Accuracy& accuracy) {
  return pair_to_json(accuracy).add("change_low", accuracy.change_low).add("change_high", accuracy.change_high).take();
}

JsonValue output_to_json(const OutputMetrics& output) {
  JsonObject json;
  json.add("name", output.name);
  for (const auto& [key, figure] : kOutputFigures) json.add_if(key, output.*figure);
  if (output.top1) json.add("top1", accuracy_to_json(*output.top1));
  if (output.top5) json.add("top5", accuracy_to_json(*output.top5));
  if (output.perplexity) json.add("perplexity", pair_to_json(*output.perplexity).take());
  if (!output.collapse.empty()) json.add("collapse", output.collapse);
  return json.take();
}

void add_comparison(JsonObject& json, const Comparison& comparison) {
  json.add("samples", comparison.samples).add("outputs", json_list(comparison.outputs, output_to_json));
  for (const auto& [key, figure] : kTaskFigures) json.add_if(key, comparison.*figure);
  json.add("input_ranges", json_list(comparison.inputs, [](const InputStatistics& input) {
             return JsonObject()
                 .add("name", input.name)
                 .add("min", input.min)
                 .add("max", input.max)
                 .add("mean", input.mean)
                 .add("deviation", input.deviation)
                 .take();
           }));
  json.add("changed_samples", json_list(comparison.changed_samples, [](const SampleChange& sample) {
             return JsonObject().add("name", sample.name).add("sqnr", sample.sqnr).add("change", sample.detail).take();
           }));
}

JsonObject facts_to_json(const ModelFacts& model) {
  return std::move(JsonObject().add("path", model.path).add("bytes", model.bytes).add_if("median_ms", model.median_ms));
}

JsonValue check_to_json(const Check& check) {
  return JsonObject().add("name", check.name).add("passed", check.passed).add("message", check.message).take();
}

JsonValue search_point_to_json(const SearchPoint& point) {
  return JsonObject().add("bytes", point.bytes).add("error", point.error).add("chosen", point.chosen).take();
}

JsonValue candidate_to_json(const CandidateReport& candidate) {
  JsonObject json = facts_to_json(candidate);
  json.add("target", candidate.target).add("precision", candidate.precision).add("passed", candidate.passed());
  json.add("checks", json_list(candidate.checks, check_to_json));
  if (candidate.comparison) add_comparison(json, *candidate.comparison);
  json.add("worst_layers", json_list(candidate.worst_layers, [&](size_t index) {
             LayerReport layer = candidate.layers[index];
             layer.histogram = {};
             return layer_to_json(layer);
           }));
  json.add("layers", json_list(candidate.layers, layer_to_json));
  return json.add("search", json_list(candidate.search, search_point_to_json)).take();
}

FigurePair pair_from_json(const JsonValue& json) {
  return {json.at("reference").as_number(), json.at("candidate").as_number()};
}

OutputMetrics output_from_json(const JsonValue& json) {
  OutputMetrics output{.name = json.at("name").as_string()};
  for (const auto& [key, figure] : kOutputFigures) {
    if (const JsonValue* found = json.find(key)) output.*figure = found->as_number();
  }
  if (const JsonValue* found = json.find("top1")) output.top1 = Accuracy{pair_from_json(*found)};
  if (const JsonValue* found = json.find("perplexity")) output.perplexity = pair_from_json(*found);
  return output;
}

CandidateReport candidate_from_json(const JsonValue& json) {
  CandidateReport candidate;
  candidate.path = json.at("path").as_string();
  candidate.bytes = static_cast<uint64_t>(json.at("bytes").as_int(0));
  if (json.find("outputs") == nullptr) return candidate;
  Comparison comparison{.samples = static_cast<size_t>(json.at("samples").as_int(0))};
  for (const JsonValue& output : json.at("outputs").as_array()) comparison.outputs.push_back(output_from_json(output));
  for (const auto& [key, figure] : kTaskFigures) {
    if (const JsonValue* found = json.find(key)) comparison.*figure = found->as_number();
  }
  candidate.comparison = std::move(comparison);
  return candidate;
}

}  // namespace

JsonValue layer_to_json(const LayerReport& layer) {
  const auto range = [](Range span) { return json_list(std::array{span.min, span.max}); };
  JsonObject json;
  json.add("name", layer.name).add("type", layer.type).add("precision", layer.precision).add("bits", layer.bits);
  json.add("weights", layer.weights).add("bytes", layer.bytes);
  if (layer.weights > 0)
    json.add("bits_per_weight", 8 * static_cast<double>(layer.bytes) / static_cast<double>(layer.weights));
  if (!layer.note.empty()) json.add("note", layer.note);
  json.add_if("own_sqnr", layer.own_sqnr)
      .add_if("weight_sqnr", layer.weight_sqnr)
      .add_if("activation_sqnr", layer.activation_sqnr);
  json.add_if("accumulated_sqnr", layer.accumulated_sqnr).add_if("output_sqnr", layer.output_sqnr);
  if (layer.range) json.add("range", range(*layer.range));
  if (!layer.histogram.counts.empty()) {
    json.add(
        "histogram",
        JsonObject().add("span", range(layer.histogram.span)).add("counts", json_list(layer.histogram.counts)).take());
  }
  if (!layer.fix.empty()) json.add("fix", parse_json(layer.fix));
  return json.take();
}

std::string to_json(const Report& report) {
  JsonObject settings;
  for (const auto& [name, value] : report.settings) settings.add(name, value);
  JsonObject json;
  json.add("version", kReportVersion).add("command", report.command).add("passed", report.passed());
  json.add("measured", !report.measured_on.empty())
      .add("measured_on", report.measured_on)
      .add("warnings", json_list(report.warnings));
  json.add("reference", facts_to_json(report.reference).take())
      .add("candidates", json_list(report.candidates, candidate_to_json));
  json.add("inputs", json_list(report.inputs, [](const InputHash& input) {
             return JsonObject().add("role", input.role).add("path", input.path).add("sha256", input.sha256).take();
           }));
  return format_json(json.add("settings", settings.take()).take());
}

std::vector<CandidateReport> read_report_figures(const std::filesystem::path& path) {
  return in_context(path.string(), [&] {
    const JsonValue json = read_json_file(path);
    require(json.find("candidates") != nullptr, "is not a JSON report of `quantize` or `compare`");
    const int64_t version = json.at("version").as_int(1);
    require(version <= kReportVersion, "has version {}, from a later release; this one reads {}", version,
            kReportVersion);
    std::vector<CandidateReport> candidates;
    for (const JsonValue& candidate : json.at("candidates").as_array())
      candidates.push_back(candidate_from_json(candidate));
    return candidates;
  });
}

}  // namespace bitfold
