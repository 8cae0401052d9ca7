bitfold_library(converter PUBLIC bitfold::passes)
