find_package(hwy REQUIRED)
find_package(TBB REQUIRED)

# Repacking weights is plain loops, which GCC's -O2 would leave scalar.
set_source_files_properties(conv/panels.cc conv/epilogue.cc conv/winograd_sweep.cc
                            PROPERTIES COMPILE_OPTIONS -ftree-vectorize)
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU)
  # Interleaves the long chains of neighbouring vectors, which makes exponentials a fifth quicker.
  set_source_files_properties(kernels/activation.cc PROPERTIES COMPILE_OPTIONS -fschedule-insns)
endif()
bitfold_library(runtime_min PUBLIC bitfold::encoder PRIVATE hwy::hwy TBB::tbb)

# Kernels are built for AVX-512, AVX2, NEON and 16-byte vectors in plain C++. Highway distrusts that last target under
# GCC 12 because of an aliasing bug in the compiler, which -fno-strict-aliasing avoids.
target_compile_definitions(
  bitfold_runtime_min
  PRIVATE HWY_BROKEN_EMU128=0 HWY_COMPILE_ALL_ATTAINABLE
          "HWY_DISABLED_TARGETS=(HWY_SSSE3|HWY_SSE4|HWY_SVE|HWY_SVE2|HWY_SVE_256|HWY_SVE2_128)")
target_compile_options(bitfold_runtime_min PRIVATE -fno-strict-aliasing -fno-math-errno)
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
  # GCC would clear each kernel's job with `rep stos`, which takes as long as a small job does.
  target_compile_options(bitfold_runtime_min PRIVATE -mmemset-strategy=vector_loop:256:noalign,libcall:-1:noalign)
endif()
