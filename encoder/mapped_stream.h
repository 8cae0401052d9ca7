// Packed weights whose stream is a view of a file.
#pragma once

#include <memory>

#include "graph/constant.h"
#include "graph/quantization.h"

namespace bitfold {

// `stream` comes from MappedFile::constant.
std::shared_ptr<const PackedWeights> with_mapped_stream(PackedWeights weights, Constant stream);

// Lets the pages of such a stream leave memory, as when a kernel has its own copy. They return if they are read again.
// Does nothing for other weights, or for null.
void release_mapped_stream(const std::shared_ptr<const PackedWeights>& weights);

}  // namespace bitfold
