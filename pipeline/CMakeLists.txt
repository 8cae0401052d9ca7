bitfold_library(pipeline PUBLIC bitfold::evaluation bitfold::quantizer)
set_source_files_properties(jobs.cc PROPERTIES COMPILE_DEFINITIONS BITFOLD_VERSION="${PROJECT_VERSION}")
