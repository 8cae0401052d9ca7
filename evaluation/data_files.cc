#include "evaluation/data_files.h"

#include <algorithm>
#include <span>

#include "converter/converter.h"
#include "evaluation/text.h"

namespace bitfold {

namespace fs = std::filesystem;

bool is_numpy_file(const fs::path& path) { return extension_of(path) == ".npy" || extension_of(path) == ".npz"; }

// Formats that we cannot decode count too: to skip such a file would drop a sample unnoticed.
bool is_image_file(const fs::path& path) {
  constexpr std::string_view kExtensions[] = {".jpg",  ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp",
                                              ".gif",  ".ppm",  ".pgm", ".pnm",  ".tif", ".tiff", ".heic",
                                              ".heif", ".avif", ".jp2", ".jxl",  ".pbm"};
  return std::ranges::count(kExtensions, extension_of(path)) > 0;
}

bool has_side_file_name(const fs::path& path) {
  constexpr std::string_view kArrays[] = {"label", "labels", "classes", "targets", "mean", "std"};
  constexpr std::string_view kImages[] = {"preview", "thumbnail", "montage", "plot", "histogram"};
  const auto marks = is_image_file(path) ? std::span<const std::string_view>(kImages) : kArrays;
  const std::vector<std::string> words = split_text(lower_case(path.stem().string()), " _-.0123456789");
  return std::ranges::find_first_of(words, marks) != words.end();
}

DataListing list_data(const fs::path& path) {
  constexpr int kDeepestFolder = 4;
  std::error_code error;
  require(fs::exists(path, error), "{}: there is no such file or folder", path.string());
  if (!fs::is_directory(path)) return {.files = {path}};
  std::vector<fs::path> images;
  std::vector<fs::path> arrays;
  for (fs::recursive_directory_iterator entry(path, fs::directory_options::follow_directory_symlink, error), end;
       !error && entry != end; entry.increment(error)) {
    const std::string name = entry->path().filename().string();
    const bool hidden = name.starts_with('.') || name == "__MACOSX" || name == "@eaDir";
    if (hidden || entry.depth() >= kDeepestFolder) entry.disable_recursion_pending();
    if (std::error_code broken_link; hidden || entry->is_directory(broken_link)) continue;
    if (is_image_file(name)) images.push_back(entry->path());
    if (is_numpy_file(name)) arrays.push_back(entry->path());
  }
  require(!error, "{}: cannot be listed: {}", path.string(), error.message());
  std::sort(images.begin(), images.end());
  std::sort(arrays.begin(), arrays.end());
  require(!images.empty() || !arrays.empty(), "{}: the folder holds no images and no .npy or .npz files",
          path.string());
  // Side files count only where there is nothing else.
  const auto weight = [](const std::vector<fs::path>& files) {
    const auto unmarked = std::ssize(files) - std::ranges::count_if(files, has_side_file_name);
    return std::pair(unmarked, unmarked == 0 ? files.size() : 0);
  };
  if (weight(images) >= weight(arrays)) return {std::move(images), std::move(arrays)};
  return {std::move(arrays), std::move(images)};
}

}  // namespace bitfold
