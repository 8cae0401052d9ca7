// Paddle inference models: a program, as protobuf or as JSON, with its parameters in one file or one file each.
#pragma once

#include "converter/import/checkpoint/checkpoint.h"
#include "converter/import/importer.h"

namespace bitfold {

const Importer& paddle_importer();
const Importer& paddle_pir_importer();

// The program beside a combined parameter file, which has the names that the file lacks. Empty if there is none.
std::filesystem::path paddle_program_beside(const std::filesystem::path& parameter_file);

// A combined parameter file. Without a program, its tensors are named "0", "1" and so on.
Checkpoint read_paddle_parameters(const MappedFile& file, const std::filesystem::path& program_file);

}  // namespace bitfold
