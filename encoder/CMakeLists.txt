bitfold_library(encoder PUBLIC bitfold::graph)
