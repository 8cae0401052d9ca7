// A network written by hand in JSON, for those who have only a checkpoint. See docs/checkpoints.md.
#pragma once

#include "converter/import/importer.h"

namespace bitfold {

const Importer& description_importer();

}  // namespace bitfold
