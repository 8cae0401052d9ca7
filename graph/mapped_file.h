#pragma once

#include <filesystem>
#include <memory>
#include <span>
#include <string_view>

#include "graph/constant.h"

namespace bitfold {

// A whole file, mapped read-only. Copies, and the constants made from it, keep the mapping alive.
class MappedFile {
 public:
  // Messages leave out the path, which the reader adds once with `in_context`.
  explicit MappedFile(const std::filesystem::path& path);
  // A copy of bytes in memory, for readers' tests and fuzzers.
  static MappedFile copy_of(std::string_view contents);

  size_t size() const { return size_; }
  std::span<const std::byte> bytes() const { return {memory_.get(), size_}; }
  std::string_view text() const { return {reinterpret_cast<const char*>(memory_.get()), size_}; }

  // Little-endian elements at any offset. Fails if they pass the end of the file. The pages of a large one leave
  // memory again when the tensor that `load` gave is released.
  Constant constant(uint64_t offset, DType dtype, Shape shape) const;

 private:
  MappedFile() = default;

  std::shared_ptr<std::byte> memory_;
  size_t size_ = 0;
  bool on_disk_ = false;
};

}  // namespace bitfold
