// Files of named weights with no graph: MindSpore's .ckpt, safetensors, .npz and Paddle's .pdiparams.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "converter/import/importer.h"

namespace bitfold {

// Which axis of a dense layer's matrix comes first.
enum class MatrixLayout : uint8_t { Unknown, OutputsFirst, InputsFirst };

struct CheckpointEntry {
  std::string name;
  Constant values;
  MatrixLayout layout = MatrixLayout::Unknown;
};

struct Checkpoint {
  std::string format;
  std::vector<CheckpointEntry> entries;
  std::vector<ListedTensor> unreadable;  // text, random state and other types that are never weights
  bool in_layer_order = true;            // false if the writer sorted the entries by name
};

// `model` may supply the names that a Paddle parameter file lacks. Messages name the file.
Checkpoint read_checkpoint(const std::filesystem::path& path, const std::filesystem::path& model = {});

// For `inspect`. As a model, a checkpoint is refused with advice.
const Importer& checkpoint_importer();

}  // namespace bitfold
