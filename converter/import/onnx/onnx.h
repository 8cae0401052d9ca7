#pragma once

#include "converter/import/importer.h"

namespace bitfold {

const Importer& onnx_importer();

}  // namespace bitfold
