bitfold_library(quantizer PUBLIC bitfold::passes bitfold::evaluation)
