bitfold_library(quantizer PUBLIC bitfold::passes bitfold::evaluation)

# The inner loops are plain C++ (see simd.h). These flags let the compiler vectorize them, and change no result.
target_compile_options(bitfold_quantizer PRIVATE -O3 -fno-trapping-math -fno-math-errno)
