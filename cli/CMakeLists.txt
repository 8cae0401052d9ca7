find_package(CLI11 REQUIRED)

# The commands are a library, so that tests can call them.
file(GLOB sources CONFIGURE_DEPENDS *.cc)
list(REMOVE_ITEM sources ${CMAKE_CURRENT_SOURCE_DIR}/main.cc)
add_library(bitfold_commands STATIC ${sources})
add_library(bitfold::cli ALIAS bitfold_commands)
target_link_libraries(bitfold_commands PUBLIC bitfold::pipeline PRIVATE CLI11::CLI11)

add_executable(bitfold_cli main.cc)
target_link_libraries(bitfold_cli PRIVATE bitfold_commands)
set_target_properties(bitfold_cli PROPERTIES OUTPUT_NAME bitfold RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})

# Reading arguments takes no time, and optimizing the parser would double its build.
set_source_files_properties(arguments.cc PROPERTIES COMPILE_OPTIONS -O0)
