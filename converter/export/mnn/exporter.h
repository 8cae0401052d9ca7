#pragma once

#include "converter/export/export.h"

namespace bitfold {

Exporter mnn_exporter();

}  // namespace bitfold
