#include "converter/export/mnn/net.h"

#include <algorithm>
#include <cmath>

#include "converter/import/builder.h"

namespace bitfold::mnn {
namespace {

// A FlatBuffer ends at 2 GiB. The weights of a model larger than this go to MODEL.mnn.weight, where MNN looks.
constexpr size_t kMostInlineBytes = size_t{3} << 29;
constexpr size_t kLeastExternalBytes = 4096;

template <class T>
std::vector<T> elements_as(const Tensor& tensor) {
  const Tensor cast = tensor.cast(kDTypeOf<T>);
  return {cast.data<T>(), cast.data<T>() + cast.size()};
}

// Max pooling nudges its scale, which must not count as another grid.
bool is_same_rounding(const Rounding& a, const Rounding& b) {
  if (!a || !b) return !a && !b;
  return a->zero == b->zero && std::abs(a->scale / b->scale - 1) < 1e-6F;
}

}  // namespace

Ints narrowed(const std::vector<int64_t>& values) {
  Ints result;
  for (const int64_t value : values)
    result.push_back(static_cast<int32_t>(std::clamp<int64_t>(value, -INT32_MAX, INT32_MAX)));
  return result;
}

Type type_of(DType dtype) {
  switch (dtype) {
    case DType::F32: return Type::Float;
    case DType::I64:
    case DType::I32:
    case DType::Bool: return Type::Int32;
    case DType::U8: return Type::UInt8;
    case DType::I8: return Type::Int8;
    default: unsupported("{} elements", to_string(dtype));
  }
}

Rounding rounding_of(const Value& value) {
  if (!value.quantization) return std::nullopt;
  if (value.quantization->per_channel())
    unsupported("activation scales per channel (quantize the float model for MNN)");
  return GridT{.scale = value.quantization->scale(),
               .zero = static_cast<float>(value.quantization->zero_point() - 128),
               .type = Type::Int8};
}

std::vector<TensorId> NetWriter::add_op(Operator type, ParametersUnion parameters, Ints inputs,
                                        const std::vector<Rounding>& outputs) {
  const Format output_format = inputs.empty() ? Format::Plain : format(inputs[0]);
  OpT op{.inputs = std::move(inputs), .parameters = std::move(parameters), .type = type, .format = Format::Plain};
  for (const Rounding& rounding : outputs) {
    op.outputs.push_back(static_cast<TensorId>(tensors_.size()));
    tensors_.push_back({names.take(stem), output_format, rounding, !op.inputs.empty()});
  }
  op.name = tensors_[op.outputs[0]].name;
  if (!is_dry_run()) {
    move_weights_out(op.parameters);
    ops_.push_back(Op::Pack(builder_, &op));
  }
  return op.outputs;
}

template <class T>
void NetWriter::move_out(std::vector<T>& data, std::vector<int64_t>& external) {
  if (weights_file_ == nullptr) weights_file_ = &files_->open(path_.string() + ".weight");
  if (external.empty()) external.push_back(weights_file_->tellp());
  external.push_back(static_cast<int64_t>(data.size() * sizeof(T)));
  weights_file_->write(reinterpret_cast<const char*>(data.data()), external.back());
  data.clear();
}

void NetWriter::move_weights_out(ParametersUnion& parameters) {
  const auto overflows = [&](size_t bytes) {
    return bytes >= kLeastExternalBytes &&
           std::max<uint64_t>(expected_size_, builder_.GetSize() + bytes) > kMostInlineBytes;
  };
  if (BlobT* blob = parameters.AsBlob(); blob != nullptr && overflows(blob->floats.size() * sizeof(float))) {
    move_out(blob->floats, blob->external);
  }
  ConvT* conv = parameters.AsConv();
  if (conv == nullptr) return;
  if (conv->packed && overflows(conv->packed->stream.size() + conv->packed->scales.size() * sizeof(float))) {
    move_out(conv->packed->stream, conv->external);
    move_out(conv->packed->scales, conv->external);
    move_out(conv->bias, conv->external);
    conv->external.push_back(0);
  } else if (overflows(conv->weights.size() * sizeof(float))) {
    move_out(conv->weights, conv->external);
    move_out(conv->bias, conv->external);
  }
}

TensorId NetWriter::input(const std::string& name, const Value& value) {
  require(value.shape.has_value(), "input '{}' has no known rank; give its shape with --input-shape", name);
  const TensorId id =
      add(Operator::Input,
          InputT{.dims = narrowed(*value.shape), .type = type_of(value.dtype), .format = Format::Plain}, {});
  tensors_[id].name = name;
  return id;
}

TensorId NetWriter::constant(const Tensor& tensor) {
  BlobT blob{.dims = narrowed(tensor.shape()), .type = type_of(tensor.dtype())};
  if (blob.type == Type::Float) blob.floats = tensor.to_floats();
  if (blob.type == Type::Int32) blob.int32s = narrowed(tensor.to_ints());
  if (blob.type == Type::UInt8) blob.uint8s = elements_as<uint8_t>(tensor);
  if (blob.type == Type::Int8) blob.int8s = elements_as<int8_t>(tensor);
  return add(Operator::Const, std::move(blob), {});
}

TensorId NetWriter::unary(UnaryKind kind, TensorId x, const Rounding& rounding) {
  return add(Operator::Unary, UnaryT{.kind = kind, .type = Type::Float}, {x}, rounding);
}

TensorId NetWriter::clip(TensorId x, float low, float high, const Rounding& rounding) {
  return add(Operator::Clip, ClipT{.low = low, .high = high}, {x}, rounding);
}

TensorId NetWriter::reshape(TensorId x, TensorId shape) {
  return add(Operator::Reshape, ReshapeT{}, {plain(x), shape}, rounding(x));
}

TensorId NetWriter::slice(TensorId x, int32_t axis, int32_t start, int32_t end) {
  return add(Operator::Slice, SliceT{.style = 1}, {plain(x), ints({start}), ints({end}), ints({axis})}, rounding(x));
}

TensorId NetWriter::unsqueeze(TensorId x, Ints axes) {
  return add(Operator::Unsqueeze, SqueezeT{.axes = std::move(axes)}, {plain(x)}, rounding(x));
}

TensorId NetWriter::squeeze(TensorId x, Ints axes) {
  return add(Operator::Squeeze, SqueezeT{.axes = std::move(axes)}, {plain(x)}, rounding(x));
}

TensorId NetWriter::in_format(TensorId x, Format wanted) {
  if (format(x) == wanted) return x;
  if (!tensors_[x].in_other_format) {
    const TensorId converted = add(Operator::Convert, ConvertT{.from = format(x), .to = wanted}, {x}, rounding(x));
    tensors_[converted].format = wanted;
    tensors_[converted].in_other_format = x;
    tensors_[x].in_other_format = converted;
  }
  return *tensors_[x].in_other_format;
}

TensorId NetWriter::pad(TensorId x, const Ints& pads, PadFill fill, float value) {
  const size_t rank = pads.size() / 2;
  Ints pairs;
  for (size_t axis = 0; axis < rank; ++axis) pairs.insert(pairs.end(), {pads[axis], pads[rank + axis]});
  Ints inputs{plain(x), constant(Tensor::of({static_cast<int64_t>(rank), 2}, pairs))};
  if (value != 0) inputs.push_back(scalar(value));
  return add(Operator::Pad, PadT{.fill = fill}, std::move(inputs));
}

TensorId NetWriter::copy(TensorId x, DType dtype, const Rounding& rounding) {
  return add(Operator::Binary, BinaryT{.kind = BinaryKind::Mul}, {x, constant(Tensor::scalar(1.0F).cast(dtype))},
             rounding);
}

TensorId NetWriter::rounded(TensorId x, const Rounding& wanted) {
  if (is_same_rounding(rounding(x), wanted)) return x;
  std::optional<TensorId> known = wanted ? tensors_[x].as_codes : tensors_[x].as_float;
  if (!known || !is_same_rounding(rounding(*known), wanted)) known = copy(x, DType::F32, wanted);
  (wanted ? tensors_[x].as_codes : tensors_[x].as_float) = known;
  return *known;
}

void NetWriter::add_output(const std::string& name, TensorId x, DType dtype) {
  x = plain(x);
  if (!tensors_[x].can_be_output && tensors_[x].name != name) x = copy(x, dtype, {});
  tensors_[x].name = name;
  tensors_[x].can_be_output = false;
  output_names_.push_back(name);
}

void NetWriter::finish() {
  if (is_dry_run()) return;
  constexpr int8_t kOnnxConventions = 3;
  std::vector<flatbuffers::Offset<TensorGrid>> grids;
  std::vector<std::string> tensor_names;
  for (const TensorFacts& tensor : tensors_) {
    const auto id = static_cast<TensorId>(tensor_names.size());
    if (tensor.rounding) grids.push_back(CreateTensorGrid(builder_, id, Grid::Pack(builder_, &*tensor.rounding)));
    tensor_names.push_back(tensor.name);
  }
  const auto producer = builder_.CreateString("bitfold");
  const auto grid_list = grids.empty() ? 0 : builder_.CreateVector(grids);
  const auto ops = builder_.CreateVector(ops_);
  const auto outputs = builder_.CreateVectorOfStrings(output_names_);
  builder_.Finish(CreateNet(builder_, producer, grid_list, ops, outputs, kOnnxConventions,
                            builder_.CreateVectorOfStrings(tensor_names)));
  files_->write(path_, {reinterpret_cast<const char*>(builder_.GetBufferPointer()), builder_.GetSize()});
}

}  // namespace bitfold::mnn
