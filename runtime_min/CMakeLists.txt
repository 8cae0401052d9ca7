find_package(hwy REQUIRED)
find_package(TBB REQUIRED)
bitfold_library(runtime_min PUBLIC bitfold::encoder PRIVATE hwy::hwy TBB::tbb)
