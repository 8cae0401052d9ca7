// Builds an MNN model operator by operator, keeping track of each tensor's memory format and int8 grid.
#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "converter/export/names.h"
#include "converter/output_files.h"
#include "graph/graph.h"
#include "schemas/mnn_generated.h"

namespace bitfold::mnn {

using TensorId = int32_t;
using Ints = std::vector<int32_t>;
// Empty for a float tensor.
using Rounding = std::optional<GridT>;

// MNN has no 64-bit integers. Larger ones, such as the open end of a slice, saturate.
Ints narrowed(const std::vector<int64_t>& values);
Type type_of(DType dtype);
Rounding rounding_of(const Value& value);

class NetWriter {
 public:
  // With no `files`, nothing is written and no weights should be loaded: that is how a graph is checked.
  NetWriter(std::filesystem::path path, OutputFiles* files, uint64_t expected_size)
      : path_(std::move(path)), files_(files), expected_size_(expected_size) {}

  bool is_dry_run() const { return files_ == nullptr; }
  UniqueNames names;
  std::string stem;  // new tensors are named after this

  // Outputs take the format of the first input.
  std::vector<TensorId> add_op(Operator type, ParametersUnion parameters, Ints inputs,
                               const std::vector<Rounding>& outputs);
  template <class Settings>
  static ParametersUnion parameters(Settings settings) {
    ParametersUnion parameters;
    parameters.Set(std::move(settings));
    return parameters;
  }
  template <class Settings>
  TensorId add(Operator type, Settings settings, Ints inputs, const Rounding& rounding = {}) {
    return add_op(type, parameters(std::move(settings)), std::move(inputs), {rounding})[0];
  }
  TensorId add(Operator type, Ints inputs) { return add_op(type, {}, std::move(inputs), {Rounding()})[0]; }

  TensorId input(const std::string& name, const Value& value);
  TensorId constant(const Tensor& tensor);
  TensorId ints(const Ints& values) { return constant(Tensor::of(values)); }
  TensorId scalar(float value) { return constant(Tensor::scalar(value)); }
  TensorId binary(BinaryKind kind, TensorId a, TensorId b) {
    return add(Operator::Binary, BinaryT{.kind = kind}, {a, b});
  }
  TensorId unary(UnaryKind kind, TensorId x, const Rounding& rounding = {});
  TensorId clip(TensorId x, float low, float high, const Rounding& rounding = {});
  // These keep the input's rounding.
  TensorId reshape(TensorId x, TensorId shape);
  TensorId slice(TensorId x, int32_t axis, int32_t start, int32_t end);
  TensorId unsqueeze(TensorId x, Ints axes);
  TensorId squeeze(TensorId x, Ints axes);
  TensorId in_format(TensorId x, Format format);
  TensorId plain(TensorId x) { return in_format(x, Format::Plain); }
  TensorId shape_of(TensorId x) { return add(Operator::Shape, {plain(x)}); }
  // `pads` has every start, then every end.
  TensorId pad(TensorId x, const Ints& pads, PadFill fill = PadFill::Constant, float value = 0);

  // The tensor with that rounding, or with none. MNN spreads a grid across copies, pooling and Relu to every tensor
  // that lacks one, and then runs whatever it can in int8. So float and int8 tensors meet only at a product with 1.
  TensorId rounded(TensorId x, const Rounding& rounding);

  Format format(TensorId x) const { return tensors_[x].format; }
  Rounding rounding(TensorId x) const { return tensors_[x].rounding; }

  void add_output(const std::string& name, TensorId x, DType dtype);
  void finish();

 private:
  struct TensorFacts {
    std::string name;
    Format format = Format::Plain;
    Rounding rounding;
    bool can_be_output = true;
    std::optional<TensorId> in_other_format;
    std::optional<TensorId> as_float;
    std::optional<TensorId> as_codes;
  };

  TensorId copy(TensorId x, DType dtype, const Rounding& rounding);
  void move_weights_out(ParametersUnion& parameters);
  template <class T>
  void move_out(std::vector<T>& data, std::vector<int64_t>& external);

  std::filesystem::path path_;
  OutputFiles* files_;
  uint64_t expected_size_;
  std::ostream* weights_file_ = nullptr;
  flatbuffers::FlatBufferBuilder builder_;
  std::vector<flatbuffers::Offset<Op>> ops_;
  std::vector<TensorFacts> tensors_;
  std::vector<std::string> output_names_;
};

}  // namespace bitfold::mnn
