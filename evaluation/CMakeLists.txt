bitfold_library(evaluation PUBLIC bitfold::runtime_min)
