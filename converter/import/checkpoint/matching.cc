#include "converter/import/checkpoint/matching.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <cstring>

#include "converter/json_file.h"

namespace bitfold {
namespace {

using Kind = ParameterKind;
using Indices = std::vector<size_t>;

constexpr std::string_view kMapAdvice = "say which is which with --name-map";

// MindSpore's, PyTorch's, Paddle's and Keras's.
constexpr std::array<std::pair<std::string_view, Kind>, 22> kSuffixKinds{{{".weight", Kind::Weight},
                                                                          {".w_0", Kind::Weight},
                                                                          {"_weights", Kind::Weight},
                                                                          {"_weight", Kind::Weight},
                                                                          {".kernel", Kind::Weight},
                                                                          {".embedding_table", Kind::Weight},
                                                                          {".w", Kind::Weight},
                                                                          {".bias", Kind::Bias},
                                                                          {".b_0", Kind::Bias},
                                                                          {"_offset", Kind::Bias},
                                                                          {"_bias", Kind::Bias},
                                                                          {".gamma", Kind::Gamma},
                                                                          {"_scale", Kind::Gamma},
                                                                          {".beta", Kind::Beta},
                                                                          {".moving_mean", Kind::Mean},
                                                                          {".running_mean", Kind::Mean},
                                                                          {".w_1", Kind::Mean},
                                                                          {"_mean", Kind::Mean},
                                                                          {".moving_variance", Kind::Variance},
                                                                          {".running_var", Kind::Variance},
                                                                          {".w_2", Kind::Variance},
                                                                          {"_variance", Kind::Variance}}};

std::string_view kind_name(Kind kind) {
  constexpr std::array<std::string_view, 8> kNames{"other",       "weight",          "bias",         "gamma", "beta",
                                                   "moving_mean", "moving_variance", "minq and maxq"};
  return kNames[static_cast<size_t>(kind)];
}

// The layer's part of a name, and the kind that the rest of it stands for.
std::pair<std::string, Kind> split_suffix(std::string name) {
  name = '.' + name.substr(0, name.find("_deepcopy_"));
  std::ranges::replace(name, '/', '.');
  for (const auto& [suffix, kind] : kSuffixKinds) {
    // Quantizers name their scales so too.
    if (suffix == "_scale" && name.find("bn") == std::string::npos) continue;
    if (name.ends_with(suffix)) return {name.substr(0, name.size() - suffix.size()), kind};
  }
  return {name, Kind::Other};
}

std::string without_digits(std::string name) {
  std::erase_if(name, [](unsigned char letter) { return std::isdigit(letter) != 0; });
  return name;
}

Shape reversed_shape(const Shape& shape) { return {shape.rbegin(), shape.rend()}; }

class Matcher {
 public:
  Matcher(const std::vector<Parameter>& parameters, const std::vector<Parameter>& entries)
      : parameters_(parameters), entries_(entries), settled_(parameters.size()), used_(entries.size()) {
    for (size_t i = 0; i < entries.size(); ++i) entry_named_[entries[i].name] = i;
  }

  void match_names(const NameMap& map) {
    std::set<std::string_view> known;
    for (size_t i = 0; i < parameters_.size(); ++i) {
      known.insert(parameters_[i].name);
      const auto source = map.sources.find(parameters_[i].name);
      if (source == map.sources.end()) continue;
      settled_[i] = true;
      if (!source->second) continue;
      require(entry_named_.contains(*source->second), "the name map gives '{}', which the checkpoint does not hold",
              *source->second);
      add(i, entry_named_.at(*source->second), "name map");
    }
    for (const auto& [name, source] : map.sources) {
      if (known.contains(name)) continue;
      fail("the name map has '{}', which is no parameter of the model{}", name,
           suggest_nearest(name, {known.begin(), known.end()}));
    }
    for (size_t i = 0; i < parameters_.size(); ++i) {
      const auto entry = entry_named_.find(parameters_[i].name);
      if (!settled_[i] && entry != entry_named_.end() && !used_[entry->second]) add(i, entry->second, "name");
    }
  }

  void match_kind(Kind kind, bool ordered) {
    const Indices wanted = remaining(parameters_, settled_, kind);
    Indices offered = remaining(entries_, used_, kind);
    if (wanted.size() != offered.size()) {
      fail("the counts of kind '{}' do not add up: the model has {} left to fill{}, and the checkpoint has {}{}; {}",
           kind_name(kind), wanted.size(), listed(parameters_, wanted), offered.size(), listed(entries_, offered),
           kMapAdvice);
    }
    if (!ordered || is_sorted_against_its_numbers(offered)) offered = in_recovered_order(wanted, offered);
    for (size_t i = 0; i < wanted.size(); ++i) add(wanted[i], offered[i], "order");
  }

  std::vector<Match> finish() {
    Indices unused = remaining(entries_, used_, Kind::Other);
    std::erase_if(unused, [&](size_t i) { return element_count(entries_[i].shape) <= 1; });
    if (!unused.empty()) {
      fail("nothing in the model matches {} of the checkpoint's tensors{}; place or ignore them with --name-map",
           unused.size(), listed(entries_, unused));
    }
    std::ranges::sort(matches_, {}, &Match::parameter);
    settle_layouts();
    check_layers_stay_whole();
    return std::move(matches_);
  }

 private:
  static Indices remaining(const std::vector<Parameter>& side, const std::vector<bool>& done, Kind kind) {
    Indices indices;
    for (size_t i = 0; i < side.size(); ++i) {
      if (!done[i] && side[i].kind == kind) indices.push_back(i);
    }
    return indices;
  }

  static std::string listed(const std::vector<Parameter>& side, const Indices& indices) {
    std::vector<std::string> names;
    for (const size_t i : indices) names.push_back(side[i].name);
    return names.empty() ? "" : fmt::format(" ({})", some_names(names));
  }

  void add(size_t parameter, size_t entry, std::string_view reason) {
    settled_[parameter] = true;
    used_[entry] = true;
    matches_.push_back({parameter, entry, reason});
  }

  auto by_number() const {
    return [this](size_t a, size_t b) { return strverscmp(entries_[a].name.c_str(), entries_[b].name.c_str()) < 0; };
  }

  // "conv10" before "conv2" shows that someone sorted the names.
  bool is_sorted_against_its_numbers(const Indices& offered) const {
    return std::ranges::is_sorted(offered, {}, [&](size_t i) { return std::string_view(entries_[i].name); }) &&
           !std::ranges::is_sorted(offered, by_number());
  }

  // Without the file's order, a tensor is placed by its shape, and among equal shapes by the numbers in its name.
  Indices in_recovered_order(const Indices& wanted, Indices offered) const {
    const auto key = [](const Shape& shape) {
      return shape.size() == 2 ? std::min(shape, reversed_shape(shape)) : shape;
    };
    std::ranges::sort(offered, by_number());
    std::map<Shape, Indices> by_shape;
    for (auto entry = offered.rbegin(); entry != offered.rend(); ++entry)
      by_shape[key(entries_[*entry].shape)].push_back(*entry);
    Indices order;
    for (const size_t parameter : wanted) {
      Indices& rivals = by_shape[key(parameters_[parameter].shape)];
      require(!rivals.empty(), "the checkpoint has no {} of shape {} left for '{}'",
              kind_name(parameters_[parameter].kind), to_string(parameters_[parameter].shape),
              parameters_[parameter].name);
      order.push_back(rivals.back());
      rivals.pop_back();
      if (rivals.empty() ||
          without_digits(entries_[order.back()].name) == without_digits(entries_[rivals.back()].name)) {
        continue;
      }
      fail("the checkpoint does not keep its layers' order, so '{}' could be '{}' or '{}'; {}",
           parameters_[parameter].name, entries_[order.back()].name, entries_[rivals.back()].name, kMapAdvice);
    }
    return order;
  }

  // Paddle and ONNX's MatMul keep matrices as [in, out], and MindSpore and PyTorch as [out, in]. Where the file's
  // format leaves that open, a matrix that fits only when transposed shows that its square ones need it too.
  void settle_layouts() {
    const auto may_differ = [&](const Match& match) {
      return match.reason != "name" && parameters_[match.parameter].layout == MatrixLayout::InputsFirst;
    };
    const bool holds_outputs_first = std::ranges::any_of(matches_, [&](const Match& match) {
      const Shape& wanted = parameters_[match.parameter].shape;
      return may_differ(match) && entries_[match.entry].shape != wanted;
    });
    for (Match& match : matches_) {
      const Parameter& parameter = parameters_[match.parameter];
      const Parameter& entry = entries_[match.entry];
      if (entry.shape.size() == 2 && parameter.layout != MatrixLayout::Unknown) {
        match.transposed = entry.layout == MatrixLayout::Unknown ? may_differ(match) && holds_outputs_first
                                                                 : entry.layout != parameter.layout;
      }
      check_shape(parameter, entry, match);
    }
  }

  static void check_shape(const Parameter& parameter, const Parameter& entry, const Match& match) {
    const Shape shape = match.transposed ? reversed_shape(entry.shape) : entry.shape;
    // A vector may be stored ready to broadcast, as 1x64x1x1.
    const auto is_vector = [](const Shape& dims) { return std::ranges::count(dims, 1) + 1 >= std::ssize(dims); };
    const bool is_same_vector = parameter.kind != Kind::Weight && is_vector(shape) && is_vector(parameter.shape) &&
                                element_count(shape) == element_count(parameter.shape);
    if (parameter.kind == Kind::Range || shape == parameter.shape || is_same_vector) return;
    fail("'{}' has shape {}, but its match by {}, '{}', has shape {}{}", parameter.name, to_string(parameter.shape),
         match.reason, entry.name, to_string(entry.shape),
         match.reason == "order" ? fmt::format("; {}", kMapAdvice) : "");
  }

  // If the two sides put their biases on different layers, counts and shapes can still agree.
  void check_layers_stay_whole() const {
    std::map<std::pair<std::string, bool>, const Match*> first_of_layer;
    for (const Match& match : matches_) {
      const auto [layer, kind] = split_suffix(parameters_[match.parameter].name);
      if (kind == Kind::Other || match.reason != "order") continue;
      const bool normalizes = parameters_[match.parameter].kind >= Kind::Gamma;
      const Match& first = *first_of_layer.try_emplace({layer, normalizes}, &match).first->second;
      const std::string& ours = entries_[match.entry].name;
      const std::string& theirs = entries_[first.entry].name;
      if (split_suffix(ours).first == split_suffix(theirs).first) continue;
      fail("by order, '{}' and '{}' would come from different layers, as '{}' and '{}'; {}",
           parameters_[first.parameter].name, parameters_[match.parameter].name, theirs, ours, kMapAdvice);
    }
  }

  const std::vector<Parameter>& parameters_;
  const std::vector<Parameter>& entries_;
  std::map<std::string_view, size_t> entry_named_;
  std::vector<bool> settled_;
  std::vector<bool> used_;
  std::vector<Match> matches_;
};

}  // namespace

std::string_view layer_of(std::string_view name) {
  const size_t dot = name.rfind('.');
  return name.substr(0, dot == std::string_view::npos ? 0 : dot);
}

// PyTorch and Paddle call a normalization's gamma and beta its weight and bias. A vector of weights gives them away.
void assign_kinds(std::vector<Parameter>& parameters) {
  std::set<std::string> normalizations;
  for (Parameter& parameter : parameters) {
    const auto [layer, kind] = split_suffix(parameter.name);
    if (kind == Kind::Other) continue;
    parameter.kind = kind;
    if (kind == Kind::Weight && parameter.shape.size() <= 1) parameter.kind = Kind::Gamma;
    if (parameter.kind == Kind::Gamma && !parameter.name.ends_with("gamma")) normalizations.insert(layer);
  }
  for (Parameter& parameter : parameters) {
    if (parameter.kind == Kind::Bias && normalizations.contains(split_suffix(parameter.name).first))
      parameter.kind = Kind::Beta;
  }
}

bool NameMap::ignores(std::string_view name) const {
  return std::ranges::any_of(ignored, [&](std::string_view pattern) {
    return pattern.ends_with('*') ? name.starts_with(pattern.substr(0, pattern.size() - 1)) : name == pattern;
  });
}

NameMap read_name_map(const std::filesystem::path& path) {
  return in_context(path.string(), [&] {
    NameMap map;
    const JsonValue document = read_json_file(path);
    for (const JsonValue& member : document.as_object()) {
      if (member.key == "version" && member.kind == JsonValue::Kind::Number) {
        require(member.as_int() == 1, "the name map has version {}; this release reads version 1", member.text);
      } else if (member.key == "ignore") {
        for (const JsonValue& name : member.one_or_many()) map.ignored.push_back(name.as_string());
      } else if (member.kind == JsonValue::Kind::Null) {
        map.sources[member.key] = std::nullopt;
      } else if (member.key != "$schema") {
        map.sources[member.key] = member.as_string();
      }
    }
    return map;
  });
}

std::vector<Match> match_parameters(const std::vector<Parameter>& parameters, const std::vector<Parameter>& entries,
                                    bool ordered, const NameMap& map) {
  Matcher matcher(parameters, entries);
  matcher.match_names(map);
  for (const Kind kind : {Kind::Weight, Kind::Bias, Kind::Gamma, Kind::Beta, Kind::Mean, Kind::Variance, Kind::Range}) {
    matcher.match_kind(kind, ordered);
  }
  return matcher.finish();
}

std::string some_names(const std::vector<std::string>& names) {
  constexpr size_t kShown = 6;
  const auto shown = std::span(names).first(std::min(names.size(), kShown));
  return fmt::format("{}{}", fmt::join(shown, ", "), names.size() > kShown ? ", ..." : "");
}

}  // namespace bitfold
