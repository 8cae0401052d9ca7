// libFuzzer's entry point. One program serves every target, and BITFOLD_FUZZ_TARGET picks one.
#include <cstdint>
#include <cstdlib>

#include "fuzz/targets.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  static const char* const target = std::getenv("BITFOLD_FUZZ_TARGET");
  bitfold::fuzz(target != nullptr ? target : "", {reinterpret_cast<const char*>(data), size});
  return 0;
}
