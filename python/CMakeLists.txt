find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 2.12 CONFIG REQUIRED)
pybind11_add_module(_core NO_EXTRAS core.cc)
target_link_libraries(_core PRIVATE bitfold::pipeline)

install(TARGETS _core DESTINATION bitfold COMPONENT python)
install(TARGETS bitfold_cli DESTINATION "${SKBUILD_SCRIPTS_DIR}" COMPONENT python)
