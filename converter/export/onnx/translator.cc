#include "converter/export/onnx/translator.h"

#include "converter/export/onnx/weights.h"
#include "converter/import/builder.h"

namespace bitfold {

OnnxTranslator::OnnxTranslator(const Graph& graph, const Target& target, OnnxDialect dialect)
    : graph(graph),
      target(target),
      dialect(dialect),
      names_(name_values(graph, writer.names)),
      defined_(graph.values.size()),
      rounds_activations_(std::ranges::any_of(graph.values, [](const Value& value) { return !!value.quantization; })) {
  find_tables(graph.nodes);
}

void OnnxTranslator::find_tables(const std::vector<Node>& nodes) {
  for (const Node& node : nodes) {
    if (node.as<op::GatherT>() != nullptr && graph[node.input(0)].is_constant()) tables_.insert(node.input(0));
    for (const Block& block : node.blocks) find_tables(block.nodes);
  }
}

void OnnxTranslator::translate() {
  for (const ValueId id : graph.inputs) {
    std::string& name = names_[static_cast<size_t>(id)];
    writer.declare_input(name, graph[id]);
    writer.start_layer(name);
    if (graph[id].quantization) name = round(name, *graph[id].quantization);
  }
  translate(graph.nodes);
  for (const ValueId id : graph.outputs) {
    const std::string name = read(id);
    if (graph[id].packed) writer.rename(name, names_[static_cast<size_t>(id)]);
    writer.declare_output(names_[static_cast<size_t>(id)], graph[id]);
  }
  refusals_.fail_if_any("ONNX");
}

void OnnxTranslator::translate(const std::vector<Node>& nodes) {
  for (const Node& node : nodes) refusals_.attempt(node, [&] { translate(node); });
}

void OnnxTranslator::translate(const Node& node) {
  writer.start_layer(node.name());
  const Names results = translate_onnx_operator(*this, node);
  for (size_t index = 0; index < node.outputs.size(); ++index) {
    const ValueId id = node.outputs[index];
    if (id == kNoValue) continue;
    require(index < results.size(), "it has {} outputs, but its operator gives {}", node.outputs.size(),
            results.size());
    const std::optional<Quantization>& quantization = graph[id].quantization;
    writer.rename(quantization ? round(results[index], *quantization) : results[index],
                  names_[static_cast<size_t>(id)]);
  }
}

OnnxTranslator::Names OnnxTranslator::conditional(const Node& node) {
  return writer.add_if(read(node.input(0)), node.outputs.size(), [&](size_t branch) {
    translate(node.blocks.at(branch).nodes);
    writer.start_layer(node.name());
    for (const ValueId id : node.blocks[branch].outputs) {
      writer.declare_output(writer.add("Identity", {read(id)}), {.dtype = graph[id].dtype});
    }
  });
}

std::string OnnxTranslator::read(ValueId id) {
  if (id == kNoValue) return {};
  if (graph[id].packed) return onnx_real_weights(*this, id);
  const auto index = static_cast<size_t>(id);
  if (graph[id].constant && !defined_[index]) writer.define(names_[index], *graph[id].constant);
  defined_[index] = true;
  return names_[index];
}

OnnxTranslator::Names OnnxTranslator::read_all(const Node& node) {
  Names names;
  for (const ValueId id : node.inputs) names.push_back(read(id));
  return names;
}

std::string OnnxTranslator::read_int64(ValueId id, size_t wanted_rank) {
  if (id == kNoValue) return {};
  const bool has_rank = rank(id) == static_cast<int64_t>(wanted_rank);
  if (const std::optional<Constant>& constant = graph[id].constant;
      constant && !(has_rank && graph[id].dtype == DType::I64)) {
    return writer.constant(constant->load().cast(DType::I64).reshaped(Shape(wanted_rank, constant->size())), "ints");
  }
  std::string name = read(id);
  if (graph[id].dtype != DType::I64) name = writer.cast(name, DType::I64);
  return has_rank ? name : writer.add("Reshape", {name, writer.ints(Ints(wanted_rank, -1))});
}

std::string OnnxTranslator::read_scalar(ValueId id) {
  return id == kNoValue || rank(id) == 0 ? read(id) : writer.add("Reshape", {read(id), writer.ints({})});
}

std::string OnnxTranslator::read_for_float(ValueId id) {
  // ONNX Runtime removes Identity, adding 0 and multiplying by 1 before it looks for patterns, but not this.
  return dialect.onnxruntime && rounds_activations_ ? writer.add("Max", {read(id)}) : read(id);
}

std::string OnnxTranslator::derived(ValueId id, std::string_view role, const std::function<Constant()>& make,
                                    int bits) {
  const auto [entry, added] = derived_.try_emplace({id, std::string(role)});
  if (added) {
    entry->second = writer.names.take(fmt::format("{}/{}", names_[static_cast<size_t>(id)], role));
    writer.define(entry->second, make(), bits);
  }
  return entry->second;
}

std::string OnnxTranslator::round(const std::string& real, const Quantization& quantization) {
  const Shape shape = quantization.per_channel() ? Shape{std::ssize(quantization.scales)} : Shape{};
  Tensor zero_points = Tensor::of(shape, quantization.zero_points);
  if (target.symmetric_activations) {
    require(std::ranges::count(quantization.zero_points, 128) == zero_points.size(),
            "its output was quantized for another target; quantize the float model with --target {}", target.name);
    zero_points = Tensor::zeros(DType::I8, shape);
  }
  const std::string scale = writer.constant(Tensor::of(shape, quantization.scales), "scale");
  const std::string zero_point = writer.constant(zero_points, "zero_point");
  OnnxWriter::Attributes attributes;
  if (quantization.per_channel()) attributes.push_back({"axis", quantization.axis});
  const std::string codes = writer.add("QuantizeLinear", {real, scale, zero_point}, attributes);
  return writer.add("DequantizeLinear", {codes, scale, zero_point}, attributes);
}

}  // namespace bitfold
