#include <fmt/format.h>

#include <catch2/catch.hpp>
#include <cstdlib>
#include <fstream>
#include <iterator>

#include "converter/converter.h"

namespace bitfold {
namespace {

// Reads and writes the page from the repository's root.
TEST_CASE("the table of operators is current") {
  constexpr const char* kPage = "docs/operators.md";
  constexpr std::string_view kHeader = "| Format | Count | Operators |\n|---|---|---|\n";
  std::string table(kHeader);
  for (const auto& [format, types] : supported_operators()) {
    table += fmt::format("| {} | {} | `{}` |\n", format, types.size(), fmt::join(types, "` `"));
  }
  std::ifstream file(kPage);
  std::string page(std::istreambuf_iterator<char>(file), {});
  const size_t start = page.find(kHeader);
  REQUIRE(start != std::string::npos);
  const size_t length = page.find("\n\n", start) + 1 - start;
  if (std::getenv("BITFOLD_UPDATE_DOCS") != nullptr) {
    std::ofstream(kPage) << page.replace(start, length, table);
    return;
  }
  INFO("run this test with BITFOLD_UPDATE_DOCS=1 to rewrite the table");
  CHECK(page.substr(start, length) == table);
}

}  // namespace
}  // namespace bitfold
