bitfold_library(encoder PUBLIC bitfold::graph PRIVATE $<BUILD_INTERFACE:bitfold_model_schema>)
target_compile_options(bitfold_encoder PRIVATE -fopenmp-simd)
