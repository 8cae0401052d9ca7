// Which files of a folder are samples. docs/data.md has the rules.
#pragma once

#include <filesystem>
#include <vector>

namespace bitfold {

bool is_numpy_file(const std::filesystem::path& path);
bool is_image_file(const std::filesystem::path& path);

// Whether a word of the name marks a file that lies beside the samples, as in train_labels.npy or preview.png.
bool has_side_file_name(const std::filesystem::path& path);

// Each in file-name order.
struct DataListing {
  std::vector<std::filesystem::path> files;   // the images or the NumPy files, whichever the folder stands for
  std::vector<std::filesystem::path> others;  // the other kind
};

// A file stands for itself.
DataListing list_data(const std::filesystem::path& path);

}  // namespace bitfold
