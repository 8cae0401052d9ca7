#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <ostream>
#include <span>
#include <string_view>
#include <vector>

namespace bitfold {

// Fails with an InputError if `path` is one of `inputs`, is a folder, or cannot be created. Leaves nothing behind, so
// call it before the long work. Folders that do not exist yet are fine.
void check_destination(const std::filesystem::path& path, std::span<const std::filesystem::path> inputs = {});

// Files that appear together, whole, on `commit`. Until then earlier files of those names are untouched, and an error,
// a signal or destruction leaves nothing behind. A failed write, as on a full disk, throws std::system_error.
class OutputFiles {
 public:
  // No output may replace one of `inputs`.
  explicit OutputFiles(std::vector<std::filesystem::path> inputs = {});
  OutputFiles(OutputFiles&&) noexcept;
  OutputFiles& operator=(OutputFiles&&) noexcept;
  ~OutputFiles();

  // A binary, seekable stream that lasts until `commit`. Each path may be opened once.
  std::ostream& open(const std::filesystem::path& path);
  // A whole file at once. Unlike `open`, this suits any number of files.
  void write(const std::filesystem::path& path, std::string_view contents);

  // The files so far, in the order of their opening, and their total size.
  std::vector<std::filesystem::path> paths() const;
  uint64_t size() const;

  // Makes missing folders, and puts every file in its place. If one cannot be placed, the others are put back.
  void commit();

 private:
  class File;
  File& add(const std::filesystem::path& path);

  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace bitfold
