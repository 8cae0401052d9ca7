# find_package(bitfold) gives bitfold::runtime_min.
include(CMakeFindDependencyMacro)
find_dependency(fmt)
find_dependency(hwy)
find_dependency(TBB)
include(${CMAKE_CURRENT_LIST_DIR}/bitfoldTargets.cmake)
