// Reads and writes `.bfm` files. docs/bfm.md describes the layout.
#pragma once

#include <cstdint>
#include <filesystem>
#include <iosfwd>
#include <string_view>

#include "graph/graph.h"
#include "graph/mapped_file.h"

namespace bitfold {

// Whether a file with these first bytes claims to be a `.bfm`.
bool is_bfm(std::string_view contents);

// Checks the whole file. The graph's constants are views of it, and keep it mapped.
Graph read_bfm(const std::filesystem::path& path);
Graph read_bfm(const MappedFile& file);

// Loads one constant at a time, so the model need not fit in memory.
void write_bfm(const Graph& graph, std::ostream& out);

// The bytes that write_bfm would write. Loads no weights.
uint64_t bfm_size(const Graph& graph);

}  // namespace bitfold
