#include "converter/import/checkpoint/load.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <unordered_map>

#include "converter/import/builder.h"
#include "converter/import/checkpoint/matching.h"
#include "graph/topology.h"

namespace bitfold {
namespace {

using EntriesByName = std::map<std::string, const CheckpointEntry*, std::less<>>;

constexpr std::string_view kRangeSuffix = ".minq";

bool holds_reals(DType dtype) { return computed_dtype(dtype) == DType::F32; }

// A slot is named after its weight. Some prefixes are also likely names for a layer, so that weight has to exist.
bool is_optimizer_state(std::string_view name, const EntriesByName& entries) {
  static const std::set<std::string_view> kSlots{"moments",   "moment", "moment1", "moment2",    "mean_square",
                                                 "mean_grad", "accum",  "linear",  "stat",       "adam_m",
                                                 "adam_v",    "lamb_m", "lamb_v",  "accu_grads", "vhat"};
  const size_t dot = name.find('.');
  return dot != std::string_view::npos && kSlots.contains(name.substr(0, dot)) &&
         entries.contains(name.substr(dot + 1));
}

// Kinds and layouts from how nodes read the parameters, for names that tell nothing.
void note_uses(const Graph& graph, std::vector<Parameter>& parameters) {
  std::unordered_map<std::string_view, Parameter*> named;
  for (Parameter& parameter : parameters) named[parameter.name] = &parameter;
  std::vector<bool> is_product(graph.values.size());
  for (const Node& node : graph.nodes) {
    const auto note = [&](size_t input, ParameterKind kind, MatrixLayout layout = MatrixLayout::Unknown) {
      const auto found = node.input(input) == kNoValue ? named.end() : named.find(graph[node.input(input)].name);
      if (found == named.end()) return;
      found->second->kind = kind;
      if (found->second->shape.size() == 2) found->second->layout = layout;
    };
    const auto* binary = node.as<op::BinaryT>();
    if (const auto* product = node.as<op::MatMulT>()) {
      note(1, ParameterKind::Weight, product->transpose_b ? MatrixLayout::OutputsFirst : MatrixLayout::InputsFirst);
      is_product[static_cast<size_t>(node.outputs[0])] = true;
    } else if (node.as<op::ConvT>() != nullptr) {
      note(kConvWeights, ParameterKind::Weight, MatrixLayout::OutputsFirst);
      note(kConvBias, ParameterKind::Bias);
    } else if (node.as<op::BatchNormT>() != nullptr || node.as<op::LayerNormT>() != nullptr) {
      for (size_t input = 1; const ParameterKind kind : {ParameterKind::Gamma, ParameterKind::Beta, ParameterKind::Mean,
                                                         ParameterKind::Variance}) {
        note(input++, kind);
      }
    } else if (binary != nullptr && binary->kind == op::BinaryKind::Add &&
               is_product[static_cast<size_t>(node.inputs[0])]) {
      note(1, ParameterKind::Bias);
    }
  }
}

class CheckpointLoader {
 public:
  CheckpointLoader(const Checkpoint& checkpoint, const ReadOptions& options)
      : checkpoint_(checkpoint),
        log_(options.log),
        map_(options.name_map.empty() ? NameMap() : read_name_map(options.name_map)) {
    for (const CheckpointEntry& entry : checkpoint.entries) entries_[entry.name] = &entry;
  }

  Graph load(const std::function<Graph(const ParameterHook&)>& read, const std::string& file_name) {
    const Graph draft = read([&](const std::string& name, const Constant& values) {
      declare(name, values);
      return values;
    });
    in_context(file_name, [&] { match_weights(draft); });
    Graph graph = read([&](const std::string& name, const Constant& values) {
      const auto replacement = replacements_.find(name);
      return replacement == replacements_.end() ? values : replacement->second;
    });
    in_context(file_name, [&] { match_ranges(graph); });
    if (!set_aside_.empty()) say(fmt::format("  set aside, as no weights of the model: {}", some_names(set_aside_)));
    prune(graph);
    return graph;
  }

 private:
  void say(const std::string& line) const {
    if (log_) log_(line);
  }

  void declare(const std::string& name, const Constant& values) {
    if (!declared_.insert(name).second) return;
    if (name.ends_with(kRangeSuffix) && values.is_missing()) {
      range_slots_.push_back({name, {}, ParameterKind::Range});
    } else if (holds_reals(values.dtype())) {
      parameters_.push_back({name, values.shape()});
      if (values.is_missing()) unfilled_.insert(name);
    }
  }

  // The part of the name map that is about ranges, or the rest.
  NameMap map_part(bool ranges) const {
    NameMap part;
    for (const auto& [name, source] : map_.sources) {
      if (!name.ends_with(".maxq") && name.ends_with(kRangeSuffix) == ranges) part.sources.emplace(name, source);
    }
    return part;
  }

  std::vector<Parameter> offered_weights(const Graph& draft) {
    std::set<std::string_view> unread;
    for (const Value& value : draft.values) {
      if (value.constant && !declared_.contains(value.name)) unread.insert(value.name);
    }
    std::set<std::string_view> asked_for(declared_.begin(), declared_.end());
    for (const auto& [name, source] : map_.sources) {
      if (source) asked_for.insert(*source);
    }
    std::vector<Parameter> offered;
    for (const CheckpointEntry& entry : checkpoint_.entries) {
      const bool is_spare = is_optimizer_state(entry.name, entries_) || unread.contains(entry.name);
      if (!holds_reals(entry.values.dtype()) || map_.ignores(entry.name) ||
          (is_spare && !asked_for.contains(entry.name))) {
        set_aside_.push_back(entry.name);
      } else if (entry.name.ends_with(kRangeSuffix)) {
        observers_.push_back({entry.name, {}, ParameterKind::Range});
      } else if (!entry.name.ends_with(".maxq")) {
        offered.push_back({entry.name, entry.values.shape(), ParameterKind::Other, entry.layout});
      }
    }
    assign_kinds(offered);
    return offered;
  }

  void match_weights(const Graph& draft) {
    note_uses(draft, parameters_);
    assign_kinds(parameters_);
    const std::vector<Parameter> offered = offered_weights(draft);
    const std::vector<Match> matches =
        match_parameters(parameters_, offered, checkpoint_.in_layer_order, map_part(false));
    say(fmt::format("{} parameters come from the checkpoint:", matches.size()));
    for (const Match& match : matches) {
      const Parameter& parameter = parameters_[match.parameter];
      const std::string& source = offered[match.entry].name;
      const auto fitted = [shape = parameter.shape, transposed = match.transposed](const Tensor& stored) {
        return (transposed ? swap_conv_channels(stored, 1) : stored).cast(DType::F32).reshaped(shape);
      };
      replacements_.emplace(parameter.name, entries_.at(source)->values.then(DType::F32, parameter.shape, fitted));
      filled_from_[source] = parameter.name;
      unfilled_.erase(parameter.name);
      say(fmt::format("  {} <- {} ({}, by {}{})", parameter.name, source, to_string(parameter.shape), match.reason,
                      match.transposed ? ", transposed" : ""));
    }
    require(unfilled_.empty(), "nothing fills {}; say what does with --name-map",
            some_names({unfilled_.begin(), unfilled_.end()}));
    for (const Parameter& parameter : parameters_) {
      if (replacements_.contains(parameter.name) || element_count(parameter.shape) <= 8) continue;
      say(fmt::format("  {} keeps the model's values", parameter.name));
    }
    for (const Parameter& entry : offered) {
      if (!filled_from_.contains(entry.name)) set_aside_.push_back(entry.name);
    }
  }

  // The tensor that an observer's own name points at, if it does.
  std::string observed_by(const Graph& graph, std::string_view observer) const {
    const std::string_view path = layer_of(observer);
    if (value_named_.contains(std::string(path))) return std::string(path);
    if (path.ends_with("fake_quant_input") && graph.inputs.size() == 1) return graph[graph.inputs[0]].name;
    const std::string weights = path.ends_with("fake_quant_weight") ? sibling(path, "weight") : std::string(path);
    return filled_from_.contains(weights) ? filled_from_.at(weights) : "";
  }

  static std::string sibling(std::string_view name, std::string_view last) {
    return layer_of(name).empty() ? std::string(last) : fmt::format("{}.{}", layer_of(name), last);
  }

  // Observers that their names do not place go, in order, to the tensors that the model marks, or to its activations.
  std::vector<Parameter> range_slots(const Graph& graph, NameMap& map) const {
    std::set<std::string> placed;
    for (const auto& [slot, source] : map.sources) placed.insert(source.value_or(""));
    size_t unplaced = 0;
    for (const Parameter& observer : observers_) {
      if (placed.contains(observer.name)) continue;
      const std::string tensor = observed_by(graph, observer.name);
      if (tensor.empty() || !map.sources.emplace(tensor + std::string(kRangeSuffix), observer.name).second) ++unplaced;
    }
    std::vector<Parameter> slots = range_slots_;
    std::set<std::string> names;
    for (const Parameter& slot : slots) names.insert(slot.name);
    const auto add = [&](const std::string& name) {
      if (value_named_.contains(std::string(layer_of(name))) && names.insert(name).second) {
        slots.push_back({name, {}, ParameterKind::Range});
      }
    };
    for (const auto& [slot, source] : map.sources) add(slot);
    for (const Node& node : graph.nodes) {
      if (unplaced > 0 && range_slots_.empty() && node.as<op::ActivateT>() != nullptr) {
        add(graph[node.outputs[0]].name + std::string(kRangeSuffix));
      }
    }
    return slots;
  }

  void match_ranges(Graph& graph) {
    for (ValueId id = 0; id < std::ssize(graph.values); ++id) {
      if (!graph[id].name.empty()) value_named_.emplace(graph[id].name, id);
    }
    const NameMap given = map_part(true);
    NameMap map = given;
    const std::vector<Parameter> slots = range_slots(graph, map);
    for (const Match& match : match_parameters(slots, observers_, checkpoint_.in_layer_order, map)) {
      const std::string& slot = slots[match.parameter].name;
      const std::string& observer = observers_[match.entry].name;
      const std::string tensor(layer_of(slot));
      in_context(observer, [&] { set_ranges(graph, value_named_.at(tensor), observer); });
      const bool is_inferred = match.reason == "name map" && !given.sources.contains(slot);
      say(fmt::format("  range of {} <- {} and maxq (by {})", tensor, observer, is_inferred ? "name" : match.reason));
    }
  }

  void set_ranges(Graph& graph, ValueId id, const std::string& observer) const {
    const auto upper = entries_.find(sibling(observer, "maxq"));
    require(upper != entries_.end(), "there is no maxq beside it");
    const std::vector<float> lows = entries_.at(observer)->values.load().to_floats();
    const std::vector<float> highs = upper->second->values.load().to_floats();
    const bool has_rows = graph[id].constant && !graph[id].constant->shape().empty();
    const size_t rows = has_rows ? static_cast<size_t>(graph[id].constant->shape()[0]) : 1;
    require(lows.size() == highs.size() && (lows.size() == 1 || lows.size() == rows),
            "{} minima and {} maxima do not suit '{}', which takes one of each{}", lows.size(), highs.size(),
            graph[id].name, has_rows ? fmt::format(", or {}", rows) : "");
    std::vector<Range>& ranges = graph[id].trained_ranges;
    ranges.clear();
    for (size_t i = 0; i < lows.size(); ++i) {
      require(std::isfinite(lows[i]) && std::isfinite(highs[i]) && lows[i] <= highs[i], "{} to {} is no range", lows[i],
              highs[i]);
      ranges.push_back({lows[i], highs[i]});
    }
    if (has_rows) unfold_ranges(graph, sibling(layer_of(observer), "gamma"), rows, ranges);
  }

  // A cell that holds its BatchNorm's gamma itself observed the weights with that BatchNorm folded in.
  void unfold_ranges(const Graph& graph, const std::string& gamma, size_t rows, std::vector<Range>& ranges) const {
    if (!filled_from_.contains(gamma)) return;
    const auto norm = std::ranges::find_if(graph.nodes, [&](const Node& node) {
      return node.as<op::BatchNormT>() != nullptr && graph[node.inputs[1]].name == filled_from_.at(gamma);
    });
    if (norm == graph.nodes.end() || !graph[norm->inputs[4]].constant) return;
    const std::vector<float> gammas = graph[norm->inputs[1]].constant->load().to_floats();
    const std::vector<float> variances = graph[norm->inputs[4]].constant->load().to_floats();
    require(gammas.size() == rows && variances.size() == rows, "'{}' does not have one value per row of weights",
            gamma);
    ranges.resize(rows, ranges[0]);
    for (size_t row = 0; row < rows; ++row) {
      const float inverse =
          gammas[row] == 0 ? 1 : std::sqrt(variances[row] + norm->as<op::BatchNormT>()->epsilon) / gammas[row];
      const float ends[] = {ranges[row].min * inverse, ranges[row].max * inverse};
      ranges[row] = {std::ranges::min(ends), std::ranges::max(ends)};
    }
  }

  const Checkpoint& checkpoint_;
  std::function<void(const std::string&)> log_;
  NameMap map_;
  EntriesByName entries_;

  std::set<std::string> declared_;
  std::vector<Parameter> parameters_;
  std::vector<Parameter> range_slots_;
  std::vector<Parameter> observers_;
  std::set<std::string> unfilled_;
  std::vector<std::string> set_aside_;
  std::map<std::string, Constant> replacements_;
  std::map<std::string, std::string> filled_from_;  // by entry, the parameter
  std::unordered_map<std::string, ValueId> value_named_;
};

}  // namespace

Graph read_with_checkpoint(const std::function<Graph(const ParameterHook&)>& read, const Checkpoint& checkpoint,
                           const ReadOptions& options) {
  return CheckpointLoader(checkpoint, options).load(read, options.checkpoint.string());
}

}  // namespace bitfold
