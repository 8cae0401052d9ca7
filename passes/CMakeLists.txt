bitfold_library(passes PUBLIC bitfold::runtime_min)
target_compile_options(bitfold_passes PRIVATE -fopenmp-simd)
