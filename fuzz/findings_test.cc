#include <catch2/catch.hpp>

#include "evaluation/image.h"
#include "fuzz/targets.h"
#include "graph/mapped_file.h"

namespace bitfold {

TEST_CASE("Each input that once broke a reader is read or refused") {
  int inputs = 0;
  for (const auto& folder : std::filesystem::directory_iterator("fuzz/findings")) {
    for (const auto& file : std::filesystem::directory_iterator(folder)) {
      INFO(file.path().string());
      CHECK_NOTHROW(fuzz(folder.path().filename().string(), MappedFile(file.path()).text()));
      ++inputs;
    }
  }
  CHECK(inputs > 0);
}

TEST_CASE("A cut-off BMP is refused, not filled in") {
  const MappedFile file("fuzz/findings/image/cut-off-and-16-million-rows.bmp");
  CHECK_THROWS_WITH(decode_image(file.bytes(), 3), Catch::Contains("cut off"));
}

TEST_CASE("A JPEG that is far too short for its size is refused, not filled in") {
  const MappedFile file("fuzz/findings/image/511-bytes-for-millions-of-pixels.jpg");
  CHECK_THROWS_WITH(decode_image(file.bytes(), 3), Catch::Contains("cannot hold"));
}

}  // namespace bitfold
