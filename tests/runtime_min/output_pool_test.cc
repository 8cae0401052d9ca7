#include "runtime_min/plan/output_pool.h"

#include <catch2/catch.hpp>

namespace bitfold {

TEST_CASE("an output's memory is reused only once it is released") {
  constexpr size_t kBytes = 100000;
  auto pool = std::make_shared<OutputPool>(2);
  Tensor first = pool->take(kBytes);
  const void* address = first.data<void>();
  const Tensor second = pool->take(kBytes);
  CHECK(second.data<void>() != address);

  first = {};
  const Tensor grown = pool->take(kBytes + 1000);
  CHECK(grown.data<void>() == address);
  CHECK(grown.bytes().size() >= kBytes + 1000);

  pool.reset();
  grown.data<int64_t>()[0] = 7;
  CHECK(grown.data<int64_t>()[0] == 7);
}

}  // namespace bitfold
