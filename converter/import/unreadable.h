// Files that people bring in place of a model, and what to tell them.
#pragma once

#include "converter/import/importer.h"

namespace bitfold {

// Fails if the file is what a failed download leaves: a Git LFS or git-annex pointer, or a web page.
void refuse_placeholder(const MappedFile& contents);

// For a file that no importer recognizes: says what it is, and what to do.
[[noreturn]] void refuse_unrecognized(const ModelFile& file);

}  // namespace bitfold
