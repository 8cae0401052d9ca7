#pragma once

#include "converter/export/export.h"

namespace bitfold {

Exporter paddle_exporter();

}  // namespace bitfold
