#include "runtime_min/kernels/isa.h"

#include <fmt/format.h>
#include <hwy/detect_compiler_arch.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdlib>

#include "graph/error.h"
#include "runtime_min/kernels/simd.h"

#if HWY_ARCH_X86
#include <cpuid.h>
#elif HWY_ARCH_ARM_A64
#include <sys/auxv.h>
#endif

namespace bitfold {
namespace {

// Highway has no target for the dot-product instructions, and its library spends milliseconds timing the clock when it
// is loaded. So only its headers are used, and the CPU is asked here.
std::vector<Isa> detect_isas() {
  std::vector<Isa> isas;
#if HWY_ARCH_X86
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __builtin_cpu_supports("bmi2");
  const bool avx512 = __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                      __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni");
  std::array<unsigned, 4> leaf{};
  const bool avx_vnni =
      __get_cpuid_count(7, 1, leaf.data(), &leaf[1], &leaf[2], &leaf[3]) != 0 && (leaf[0] & bit_AVXVNNI) != 0;
  if (avx2 && avx512) isas.push_back({"avx512-vnni", Isa::kAvx512, true});
  if (avx2 && avx_vnni) isas.push_back({"avx-vnni", Isa::kAvx2, true});
  if (avx2) isas.push_back({"avx2", Isa::kAvx2, false});
#elif HWY_ARCH_ARM_A64
  if ((getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0) isas.push_back({"neon-dot", Isa::kNeon, true});
  isas.push_back({"neon", Isa::kNeon, false});
#endif
  isas.push_back({"portable", Isa::kPortable, false});
  return isas;
}

const std::vector<Isa>& usable_isas() {
  static const std::vector<Isa> isas = detect_isas();
  return isas;
}

const Isa& find_isa(std::string_view name) {
  const auto found = std::ranges::find(usable_isas(), name, &Isa::name);
  if (found == usable_isas().end()) {
    fail("instruction set '{}' is not available on this CPU, which has: {}", name, fmt::join(supported_isas(), ", "));
  }
  return *found;
}

std::atomic<const Isa*> selected_isa = nullptr;

}  // namespace

const Isa& active_isa() {
  if (const Isa* isa = selected_isa.load(std::memory_order_acquire)) return *isa;
  const char* forced = std::getenv("BITFOLD_ISA");
  in_context("BITFOLD_ISA", [&] { select_isa(forced != nullptr && *forced != 0 ? forced : usable_isas()[0].name); });
  return *selected_isa;
}

std::vector<std::string> supported_isas() {
  std::vector<std::string> names;
  for (const Isa& isa : usable_isas()) names.emplace_back(isa.name);
  return names;
}

std::string_view current_isa() { return active_isa().name; }

void select_isa(std::string_view name) { selected_isa = &find_isa(name); }

}  // namespace bitfold
