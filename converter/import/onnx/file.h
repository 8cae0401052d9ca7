// An ONNX file's messages and tensors.
#pragma once

#include <map>
#include <string>

#include "converter/import/importer.h"
#include "converter/onnx_codes.h"
#include "schemas/onnx.pb.h"

namespace bitfold {

// An element type's name, for any code.
std::string onnx_type_name(int32_t code);
// Throws UnsupportedError for a type that we cannot hold.
const onnx::ElementType& onnx_element_type(int32_t code);
// The type that computed values of this element type have in our graphs.
DType onnx_computed_type(int32_t code);

std::optional<Shape> onnx_declared_shape(const onnx::Declaration& declaration);

// `shape`'s elements as bytes, from `bits`-wide ones that fill each byte from its lowest bit.
Tensor unpack_narrow_integers(const Tensor& bytes, const Shape& shape, int bits, bool is_signed);

class OnnxFile {
 public:
  // Parses all but long tensor data, which stays in the mapping.
  explicit OnnxFile(const ModelFile& file);

  const onnx::Model& model() const { return model_; }
  // Reads no data yet.
  Constant constant(const onnx::Tensor& tensor);
  // The file that holds a tensor's data, if it is not the main one.
  std::optional<std::filesystem::path> side_file(const onnx::Tensor& tensor) const;

 private:
  Constant stored(const onnx::Tensor& tensor, const onnx::ElementType& type, DType dtype, const Shape& shape);
  Constant external(const onnx::Tensor& tensor, DType dtype, const Shape& shape);

  ModelFile file_;
  onnx::Model model_;
  std::map<std::string, MappedFile> side_files_;
};

}  // namespace bitfold
