// The right class of each sample.
#pragma once

#include <cstdint>
#include <filesystem>
#include <vector>

#include "evaluation/samples.h"

namespace bitfold {

constexpr int64_t kNoLabel = -1;

// From lines of "file class", from one class a line in the samples' order, or from a NumPy array.
// Fails unless every sample gets a class.
std::vector<int64_t> read_labels(const std::filesystem::path& path, const SampleSource& samples);

// From the samples' subfolders: each is the class that its name spells or, unless all are numbers, its place in name
// order. Empty unless the samples lie in class folders.
std::vector<int64_t> labels_from_folders(const SampleSource& samples);

}  // namespace bitfold
