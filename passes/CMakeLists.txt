bitfold_library(passes PUBLIC bitfold::runtime_min)
