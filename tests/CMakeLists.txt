find_package(Catch2 REQUIRED)

# Tests spend their time in the libraries, so optimizing them would only lengthen the build.
add_compile_options(-O0)

file(GLOB support_sources CONFIGURE_DEPENDS support/*.cc)
set_source_files_properties(support/main.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
add_library(bitfold_test_support STATIC ${support_sources})
target_link_libraries(bitfold_test_support PUBLIC Catch2::Catch2 bitfold::runtime_min)
target_compile_definitions(bitfold_test_support PUBLIC CATCH_CONFIG_FAST_COMPILE)
if(Catch2_VERSION VERSION_GREATER_EQUAL 3)
  target_include_directories(bitfold_test_support BEFORE PUBLIC support/catch3)
  target_link_libraries(bitfold_test_support PUBLIC Catch2::Catch2WithMain)
endif()

# One program per folder, each linking only the library that it tests.
foreach(folder IN LISTS BITFOLD_FOLDERS)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${folder}/*.cc)
  if(sources)
    add_executable(${folder}_tests ${sources})
    target_link_libraries(${folder}_tests PRIVATE bitfold_test_support bitfold::${folder})
    add_test(NAME ${folder} COMMAND ${folder}_tests ${BITFOLD_TEST_FILTER} WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
  endif()
endforeach()

# CI builds it against the installed package. Here it is only made known to clang-tidy and editors.
add_executable(embed_example EXCLUDE_FROM_ALL ${PROJECT_SOURCE_DIR}/examples/embed/classify.cc)
target_link_libraries(embed_example PRIVATE bitfold::runtime_min)
