// MindSpore's exported graphs, from release 1.1 on.
#pragma once

#include "converter/import/importer.h"

namespace bitfold {

const Importer& mindir_importer();

}  // namespace bitfold
