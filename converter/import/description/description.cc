#include "converter/import/description/description.h"

#include <algorithm>
#include <array>

#include "converter/import/compose.h"
#include "converter/json_file.h"
#include "graph/limits.h"
#include "graph/topology.h"
#include "runtime_min/session.h"

namespace bitfold {
namespace description {
namespace {

using op::ActivationKind;
using Ints = Builder::Ints;

// Shapes are followed at two sizes of the free dimensions. A dimension that differs between them is free.
constexpr std::array<int64_t, 2> kProbeSizes{512, 1024};
using ProbedShapes = std::array<Shape, 2>;

// A parameter takes its layer's name and a suffix, as in MindSpore.
ValueId parameter(const ForeignLayer& l, std::string_view suffix, Shape shape) {
  const std::string name = fmt::format("{}.{}", l.text("name"), suffix);
  require(l.b.find(name) == kNoValue, "the name '{}' is taken", name);
  l.b.bind(name, l.b.constant(Constant::missing(DType::F32, std::move(shape))));
  return l.b.lookup(name);
}

int64_t fixed_dim(const ForeignLayer& l, int64_t axis) {
  const int64_t size = l.shape("X")[resolve_axis(axis, l.shape("X").size())];
  require(size != kFreeDim, "the input has shape {}, but the size of axis {} must be fixed", to_string(l.shape("X")),
          axis);
  return size;
}

// One number stands for every spatial axis.
Ints per_axis(const ForeignLayer& l, std::string_view key, Ints fallback) {
  require(l.rank("X") > 2, "the input has shape {}, with no spatial axis", to_string(l.shape("X")));
  const size_t rank = l.shape("X").size() - 2;
  const Ints values = l.integers(key, std::move(fallback));
  require(values.size() == 1 || values.size() == rank, "\"{}\" needs 1 or {} numbers, and has {}", key, rank,
          values.size());
  return values.size() == 1 ? Ints(rank, values[0]) : values;
}

template <class Window>
void set_padding(const ForeignLayer& l, Window& window) {
  const std::string mode = l.text("padding");
  require(mode.empty() || mode == "same" || mode == "valid", R"("padding" is "{}"; use numbers, "same" or "valid")",
          mode);
  if (mode == "same") window.pad_mode = op::PadMode::SameUpper;
  const Ints pads = l.integers("padding");
  window.pads = std::ssize(pads) == 2 * (l.rank("X") - 2) ? starts_then_ends(pads) : per_axis(l, "padding", {0});
}

template <op::ConvForm Form>
Lowered convolution(const ForeignLayer& l) {
  op::ConvT conv;
  conv.form = Form;
  conv.groups = l.count("groups", 1);
  conv.strides = per_axis(l, "stride", {1});
  conv.dilations = per_axis(l, "dilation", {1});
  set_padding(l, conv);
  const int64_t in = fixed_dim(l, 1);
  const int64_t out = l.count("channels");
  require(in % conv.groups == 0 && out % conv.groups == 0, "{} groups do not divide {} input and {} output channels",
          conv.groups, in, out);
  Shape shape = per_axis(l, "kernel", {});
  const Shape channels = Form == op::ConvForm::Forward ? Shape{out, in / conv.groups} : Shape{in, out / conv.groups};
  shape.insert(shape.begin(), channels.begin(), channels.end());
  ValueId weights = parameter(l, "weight", shape);
  if (Form == op::ConvForm::Transposed) {
    conv.output_padding = per_axis(l, "output_padding", {0});
    weights = l.b.transposed_conv_weights(weights, conv.groups, shape.size() - 2);
  }
  return l.b.add(conv, {l.input("X"), weights, l.flag("bias", true) ? parameter(l, "bias", {out}) : kNoValue});
}

Lowered dense(const ForeignLayer& l) {
  const int64_t out = l.count("channels");
  const ValueId weights = parameter(l, "weight", {out, fixed_dim(l, -1)});
  return l.b.add(op::ConvT{.form = op::ConvForm::Dense},
                 {l.input("X"), weights, l.flag("bias", true) ? parameter(l, "bias", {out}) : kNoValue});
}

Lowered batch_norm(const ForeignLayer& l) {
  std::vector<ValueId> inputs{l.input("X")};
  for (const char* suffix : {"gamma", "beta", "moving_mean", "moving_variance"}) {
    inputs.push_back(parameter(l, suffix, {fixed_dim(l, 1)}));
  }
  return l.b.add(op::BatchNormT{.epsilon = l.real("epsilon", 1e-5F)}, inputs);
}

Lowered layer_norm(const ForeignLayer& l) {
  return l.b.add(op::LayerNormT{.epsilon = l.real("epsilon", 1e-5F)},
                 {l.input("X"), parameter(l, "gamma", {fixed_dim(l, -1)}), parameter(l, "beta", {fixed_dim(l, -1)})});
}

template <op::PoolKind Kind>
Lowered pool(const ForeignLayer& l) {
  op::PoolT window;
  window.kind = Kind;
  window.kernel = per_axis(l, "kernel", {});
  window.strides = per_axis(l, "stride", window.kernel);
  window.ceil_mode = l.flag("ceil");
  window.count_padding = l.flag("count_padding");
  set_padding(l, window);
  return l.b.add(window, {l.input("X")});
}

template <op::PoolKind Kind>
Lowered global_pool(const ForeignLayer& l) {
  return l.b.add(op::PoolT{.kind = Kind, .extent = op::PoolExtent::Global}, {l.input("X")});
}

Lowered upsample(const ForeignLayer& l) {
  const std::string mode = l.text("mode", "nearest");
  require(mode == "nearest" || mode == "linear", R"("mode" is "{}"; use "nearest" or "linear")", mode);
  op::ResizeT resize{.coordinates = op::Coordinates::Asymmetric, .rounding = op::NearestRounding::Floor};
  if (mode == "linear") {
    resize.interpolation = op::Interpolation::Linear;
    resize.coordinates = l.flag("align_corners") ? op::Coordinates::AlignCorners : op::Coordinates::HalfPixel;
  }
  std::vector<float> factors(l.shape("X").size(), l.real("scale"));
  std::fill_n(factors.begin(), std::min<size_t>(factors.size(), 2), 1);
  return l.b.add(resize, {l.input("X"), l.b.floats(factors)});
}

template <op::BinaryKind Kind>
Lowered combine(const ForeignLayer& l) {
  const std::vector<ValueId> terms = l.inputs("X");
  require(terms.size() > 1, "\"inputs\" must name at least two tensors");
  ValueId result = terms[0];
  for (size_t i = 1; i < terms.size(); ++i) result = l.b.binary(Kind, result, terms[i]);
  return result;
}

struct LayerRow {
  std::string_view op;
  std::string_view keys;  // its own, separated by spaces
  LayerLowering lower;
  bool takes_several = false;
};

constexpr LayerRow kDescribedLayers[] = {
    {"conv", "channels kernel stride padding dilation groups bias", convolution<op::ConvForm::Forward>},
    {"conv_transpose", "channels kernel stride padding dilation groups bias output_padding",
     convolution<op::ConvForm::Transposed>},
    {"dense", "channels bias", dense},
    {"embedding", "rows channels",
     [](const ForeignLayer& l) -> Lowered {
       return l.b.gather(parameter(l, "weight", {l.count("rows"), l.count("channels")}), l.input("X"), 0);
     }},
    {"batch_norm", "epsilon", batch_norm},
    {"layer_norm", "epsilon", layer_norm},
    {"max_pool", "kernel stride padding ceil", pool<op::PoolKind::Max>},
    {"avg_pool", "kernel stride padding ceil count_padding", pool<op::PoolKind::Average>},
    {"global_max_pool", "", global_pool<op::PoolKind::Max>},
    {"global_avg_pool", "", global_pool<op::PoolKind::Average>},
    {"upsample", "scale mode align_corners", upsample},
    {"relu", "", lower_activation<ActivationKind::Relu>},
    {"sigmoid", "", lower_activation<ActivationKind::Sigmoid>},
    {"tanh", "", lower_activation<ActivationKind::Tanh>},
    {"gelu", "", lower_activation<ActivationKind::Gelu>},
    {"gelu_tanh", "", lower_activation<ActivationKind::GeluTanh>},
    {"relu6", "", [](const ForeignLayer& l) { return activated(l, ActivationKind::Clip, 0, 6); }},
    {"leaky_relu", "slope",
     [](const ForeignLayer& l) { return activated(l, ActivationKind::LeakyRelu, l.real("slope")); }},
    {"swish", "", [](const ForeignLayer& l) { return activated(l, ActivationKind::Swish, 1); }},
    {"hard_sigmoid", "",
     [](const ForeignLayer& l) { return activated(l, ActivationKind::HardSigmoid, 1.0F / 6, 0.5F); }},
    {"hard_swish", "", [](const ForeignLayer& l) { return activated(l, ActivationKind::HardSwish, 1.0F / 6, 0.5F); }},
    {"prelu", "channels",
     [](const ForeignLayer& l) -> Lowered {
       const ValueId slopes = parameter(l, "weight", {l.count("channels", 1)});
       return l.b.add(op::ActivateT{.kind = ActivationKind::PRelu},
                      {l.input("X"), along_channels(l.b, slopes, l.rank("X"))});
     }},
    {"softmax", "axis",
     [](const ForeignLayer& l) -> Lowered {
       return l.b.add(op::SoftmaxT{.axis = l.integer("axis", -1)}, {l.input("X")});
     }},
    {"flatten", "", [](const ForeignLayer& l) -> Lowered { return l.b.add(op::FlattenT{.axis = 1}, {l.input("X")}); }},
    {"reshape", "shape", [](const ForeignLayer& l) -> Lowered { return l.b.reshape(l.input("X"), l.vector("shape")); }},
    {"transpose", "axes",
     [](const ForeignLayer& l) -> Lowered { return l.b.transpose(l.input("X"), l.integers("axes")); }},
    {"add", "", combine<op::BinaryKind::Add>, true},
    {"mul", "", combine<op::BinaryKind::Mul>, true},
    {"concat", "axis", [](const ForeignLayer& l) -> Lowered { return l.b.concat(l.inputs("X"), l.integer("axis", 1)); },
     true},
};

std::vector<std::string_view> described_ops() {
  std::vector<std::string_view> ops;
  for (const LayerRow& row : kDescribedLayers) ops.push_back(row.op);
  return ops;
}

const LayerRow& row_of(const JsonValue& op) {
  const auto* row = std::ranges::find(kDescribedLayers, op.as_string(), &LayerRow::op);
  if (row != std::end(kDescribedLayers)) return *row;
  fail("{}: there is no layer type '{}'{}", op.where(), op.text, suggest_nearest(op.text, described_ops()));
}

// Each key takes one kind of value, so that a quoted number or a fraction is never read as something else.
ForeignSetting setting_of(const JsonValue& value) {
  const auto is_among = [&](std::string_view keys) { return std::ranges::count(split_words(keys), value.key) > 0; };
  ForeignSetting setting;
  if (is_among("mode") || (is_among("padding") && value.kind == JsonValue::Kind::String)) {
    setting.text = value.as_string();
  } else if (is_among("bias ceil count_padding align_corners")) {
    setting.add_integer(int64_t{value.as_bool()});
  } else if (is_among("epsilon slope scale")) {
    setting.add_real(value.as_number());
  } else if (is_among("channels groups rows axis")) {
    setting.add_integer(value.as_int());
  } else {
    for (const JsonValue& item : value.one_or_many()) setting.add_integer(item.as_int(INT32_MIN, INT32_MAX));
  }
  return setting;
}

class DescriptionReader {
 public:
  explicit DescriptionReader(const ReadOptions& options) : b_(options.on_parameter) {}

  Graph read(const JsonValue& root) {
    root.allow_keys({"version", "comment", "inputs", "layers", "outputs"});
    if (const JsonValue* version = root.find("version")) {
      require(version->as_int() == 1, "the description has version {}; this release reads version 1", version->text);
    }
    for (const JsonValue& input : root.at("inputs").one_or_many()) add_input(input);
    require(!latest_.empty(), "{}: there must be at least one input", root.at("inputs").where());
    latest_ = b_.graph[b_.graph.inputs[0]].name;
    for (const JsonValue& layer : root.at("layers").as_array()) add_layer(layer);
    const JsonValue* outputs = root.find("outputs");
    for (const JsonValue& name : outputs != nullptr ? outputs->one_or_many() : std::vector<JsonValue>()) {
      b_.add_output(name.as_string(), tensor_named(name));
    }
    if (b_.graph.outputs.empty()) b_.add_output(latest_, b_.lookup(latest_));
    return b_.finish();
  }

 private:
  ValueId tensor_named(const JsonValue& name) const {
    const ValueId id = b_.find(name.as_string());
    require(shapes_.contains(id), "{}: '{}' is no input and no earlier layer", name.where(), name.text);
    return id;
  }

  // A checkpoint then has to supply the tensor's minq and maxq.
  void mark_range(const JsonValue& source, std::string_view key, const std::string& tensor) {
    const JsonValue* wanted = source.find(key);
    if (wanted == nullptr || !wanted->as_bool()) return;
    require(b_.find(tensor) != kNoValue, "{}: the layer has no weights", wanted->where());
    if (b_.on_parameter) b_.on_parameter(tensor + ".minq", Constant::missing(DType::F32, {1}));
  }

  void add_input(const JsonValue& source) {
    source.allow_keys({"name", "shape", "type", "range", "comment"});
    const std::string type = source.find("type") != nullptr ? source.at("type").as_string() : "float32";
    require(type == "float32" || type == "int64" || type == "int32",
            "{}: the type is '{}'; use float32, int64 or int32", source.where(), type);
    Shape shape;
    std::vector<std::string> dim_names;
    for (const JsonValue& dim : source.at("shape").as_array()) {
      const bool is_named = dim.kind == JsonValue::Kind::String;
      require(!is_named || dim.text.find_first_not_of("0123456789") != std::string::npos,
              "{}: a size is a number without quotes, or a name for a free size", dim.where());
      shape.push_back(is_named || dim.kind == JsonValue::Kind::Null ? kFreeDim : dim.as_int(kFreeDim, INT32_MAX));
      dim_names.push_back(is_named ? dim.text : "");
    }
    require(shape.size() <= limits::kRank, "{}: the limit is {} axes", source.at("shape").where(), limits::kRank);
    latest_ = source.at("name").as_string();
    const ValueId id = b_.add_input(latest_,
                                    type == "int64"   ? DType::I64
                                    : type == "int32" ? DType::I32
                                                      : DType::F32,
                                    shape);
    b_.graph[id].dim_names = dim_names;
    for (size_t probe = 0; probe < kProbeSizes.size(); ++probe) {
      Shape& probed = shapes_[id][probe] = shape;
      if (!probed.empty() && probed[0] == kFreeDim) probed[0] = static_cast<int64_t>(probe) + 1;
      std::ranges::replace(probed, kFreeDim, kProbeSizes[probe]);
    }
    mark_range(source, "range", latest_);
  }

  ForeignOperand operand_of(ValueId id) const {
    const ProbedShapes& probed = shapes_.at(id);
    Shape shape = probed[0];
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      if (shape[axis] != probed[1][axis]) shape[axis] = kFreeDim;
    }
    return {id, b_.graph[id].dtype, shape};
  }

  void add_layer(const JsonValue& source) {
    const LayerRow& row = row_of(source.at("op"));
    std::vector<std::string_view> keys = split_words(row.keys);
    ForeignLayer layer{.b = b_, .type = row.op};
    for (const std::string_view key : keys) {
      if (const JsonValue* value = source.find(key)) layer.settings[value->key] = setting_of(*value);
    }
    keys.insert(keys.end(), {"op", "name", "inputs", "range", "weight_range", "comment"});
    source.allow_keys(keys);

    const std::string name = source.find("name") != nullptr ? source.at("name").as_string()
                                                            : fmt::format("{}_{}", row.op, ++unnamed_[row.op]);
    require(!name.empty() && b_.find(name) == kNoValue, "{}: the name '{}' is empty or taken", source.where(), name);
    layer.settings["name"].text = name;
    std::vector<ForeignOperand>& inputs = layer.operands["X"];
    const JsonValue* named = source.find("inputs");
    for (const JsonValue& input : named != nullptr ? named->one_or_many() : std::vector<JsonValue>()) {
      inputs.push_back(operand_of(tensor_named(input)));
    }
    if (inputs.empty()) inputs.push_back(operand_of(b_.lookup(latest_)));
    require(row.takes_several || inputs.size() == 1, "{}: {} takes one input", source.where(), row.op);

    in_context(fmt::format("line {}", source.line), [&] {
      b_.layer({name, std::string(row.op)}, [&] { lower(row, layer); });
    });
    mark_range(source, "weight_range", name + ".weight");
    mark_range(source, "range", name);
    latest_ = name;
  }

  void lower(const LayerRow& row, const ForeignLayer& layer) {
    const size_t first_node = b_.graph.nodes.size();
    const ValueId output = row.lower(layer).values[0];
    std::vector<ValueId> inputs = layer.inputs("X");
    std::ranges::sort(inputs);
    inputs.erase(std::unique(inputs.begin(), inputs.end()), inputs.end());
    Graph part = extract(b_.graph, std::span(b_.graph.nodes).subspan(first_node), inputs, std::span(&output, 1));
    for (size_t probe = 0; probe < kProbeSizes.size(); ++probe) {
      std::vector<Shape> input_shapes;
      for (const ValueId input : inputs) input_shapes.push_back(shapes_.at(input)[probe]);
      const TensorType type = infer_types(part, input_shapes)[static_cast<size_t>(part.outputs[0])].value();
      shapes_[output][probe] = type.shape;
      b_.graph[output].dtype = type.dtype;
    }
    b_.bind(layer.text("name"), output);
  }

  Builder b_;
  std::string latest_;
  std::unordered_map<ValueId, ProbedShapes> shapes_;
  std::map<std::string_view, int> unnamed_;
};

// Quotes and braces are ASCII in every encoding that an editor saves.
bool is_description(const MappedFile& contents, bool needs_layers) {
  std::string opening(contents.text().substr(0, 1 << 16));
  std::erase_if(opening, [](char letter) { return static_cast<signed char>(letter) <= ' '; });
  return (opening.starts_with('{') || opening.starts_with("//") || opening.starts_with("/*")) &&
         (!needs_layers ||
          (opening.find("\"layers\":[") != std::string::npos && opening.find("\"op\":") != std::string::npos));
}

Graph read_description(const ModelFile& file, const ReadOptions& options) {
  return DescriptionReader(options).read(read_json_file(file.path));
}

}  // namespace
}  // namespace description

const Importer& description_importer() {
  static const Importer importer{.format = "JSON description",
                                 .is_main_file =
                                     [](const std::filesystem::path& path) {
                                       return extension_of(path) == ".json" && std::filesystem::is_regular_file(path) &&
                                              description::is_description(MappedFile(path), true);
                                     },
                                 .recognizes =
                                     [](const ModelFile& file) {
                                       return description::is_description(file.contents,
                                                                          extension_of(file.path) != ".json");
                                     },
                                 .read = description::read_description,
                                 .list =
                                     [](const ModelFile& file) {
                                       return list_graph("JSON description", description::read_description(file, {}));
                                     }};
  return importer;
}

}  // namespace bitfold
