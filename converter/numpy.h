// NumPy's .npy and .npz files.
#pragma once

#include <filesystem>
#include <functional>
#include <iosfwd>
#include <memory>
#include <string>
#include <vector>

#include "graph/constant.h"

namespace bitfold {

struct NamedTensor {
  std::string name;
  Tensor tensor;
};

// An array that is read on demand, by any number of threads. It comes in row-major order and our byte order, however
// it is stored. Integer types that DType lacks are widened; an array of text or objects fails only when it is read.
struct NumpyArray {
  std::string name;  // empty in a .npy
  Constant whole;
  // One index of the first axis, without that axis.
  std::function<Tensor(int64_t)> row;
};

// Tells the two formats apart by content. Messages leave out the path, which callers add with `in_context`.
std::vector<NumpyArray> read_numpy(const std::filesystem::path& path);

// Writes a .npz whose arrays may be larger than memory: they wait in temporary files.
class NpzWriter {
 public:
  NpzWriter();
  ~NpzWriter();

  void add(const std::string& name, const Tensor& tensor);
  // Adds one index to the first axis of the array `name`. Fails if the shape or type differs from the earlier rows'.
  void append_row(const std::string& name, const Tensor& row);
  // Call it once, with an empty, seekable stream.
  void write(std::ostream& out);

 private:
  struct Array;
  Array& array_named(const std::string& name);
  std::vector<std::unique_ptr<Array>> arrays_;
};

void write_npz(const std::vector<NamedTensor>& arrays, std::ostream& out);

}  // namespace bitfold
