// ONNX's numbers and names for things, as its importer and its exporter both need them.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>

#include "graph/tensor.h"

namespace bitfold::onnx {

enum AttributeKind : int32_t { kReal = 1, kInteger, kText, kTensor, kGraph, kReals, kIntegers, kTexts };

constexpr int32_t kExternalLocation = 1;
constexpr std::string_view kMicrosoftDomain = "com.microsoft";

struct ElementType {
  int32_t code;
  std::string_view name;
  int bits;
  DType dtype;  // what holds one element in our graphs
  bool is_signed = true;

  bool is_native() const { return static_cast<size_t>(bits) == 8 * size_of(dtype); }
};

constexpr std::array<ElementType, 16> kElementTypes = {{
    {1, "float32", 32, DType::F32},
    {2, "uint8", 8, DType::U8, false},
    {3, "int8", 8, DType::I8},
    {4, "uint16", 16, DType::I32, false},
    {5, "int16", 16, DType::I32},
    {6, "int32", 32, DType::I32},
    {7, "int64", 64, DType::I64},
    {9, "bool", 8, DType::Bool, false},
    {10, "float16", 16, DType::F16},
    {11, "float64", 64, DType::F64},
    {12, "uint32", 32, DType::I64, false},
    {16, "bfloat16", 16, DType::BF16},
    {21, "uint4", 4, DType::U8, false},
    {22, "int4", 4, DType::I8},
    {25, "uint2", 2, DType::U8, false},
    {26, "int2", 2, DType::I8},
}};

// Each list is in the order of our enumeration.
constexpr std::array<std::string_view, 4> kPadModes = {"NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"};
constexpr std::array<std::string_view, 4> kPadFills = {"constant", "reflect", "edge", "wrap"};
constexpr std::array<std::string_view, 3> kGridFills = {"zeros", "reflection", "border"};
constexpr std::array<std::string_view, 2> kRoiCoordinates = {"output_half_pixel", "half_pixel"};
constexpr std::array<std::string_view, 3> kInterpolations = {"nearest", "linear", "cubic"};
constexpr std::array<std::string_view, 3> kOldGridInterpolations = {"nearest", "bilinear", "bicubic"};
constexpr std::array<std::string_view, 4> kCoordinates = {"half_pixel", "pytorch_half_pixel", "align_corners",
                                                          "asymmetric"};
constexpr std::array<std::string_view, 4> kRoundings = {"round_prefer_floor", "round_prefer_ceil", "floor", "ceil"};

}  // namespace bitfold::onnx
