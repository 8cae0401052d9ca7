bitfold_library(pipeline PUBLIC bitfold::converter bitfold::quantizer)
