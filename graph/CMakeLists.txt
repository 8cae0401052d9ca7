find_package(fmt REQUIRED)
find_package(Eigen3 REQUIRED NO_MODULE)
bitfold_library(graph PUBLIC bitfold_operators_schema fmt::fmt PRIVATE $<BUILD_INTERFACE:Eigen3::Eigen>)
