cmake_minimum_required(VERSION 3.22)
project(bitfold VERSION 0.1.0 LANGUAGES CXX DESCRIPTION "Quantizes neural networks and proves the accuracy kept")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")

option(BITFOLD_TESTS "Build the tests" ON)
option(BITFOLD_RUNTIME_ONLY "Build only what an embedded runtime needs" OFF)
option(BITFOLD_FUZZ "Build the fuzzer, which needs clang" OFF)
option(BITFOLD_PYTHON "Build the Python module, as pip does" OFF)

# Contraction into fused multiply-adds would let results differ between instruction sets.
add_compile_options(-Wall -Wextra -Wno-missing-field-initializers -ffp-contract=off -ffunction-sections)
if(CMAKE_UNITY_BUILD)
  # GCC takes a batched source for a header, where a member of a file-local type would be a fault.
  add_compile_options($<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>)
endif()
add_link_options(-Wl,--gc-sections)

include(cmake/Library.cmake)

# Each folder may use only those before it.
set(BITFOLD_FOLDERS schemas graph encoder runtime_min)
if(NOT BITFOLD_RUNTIME_ONLY)
  list(APPEND BITFOLD_FOLDERS passes converter evaluation quantizer pipeline cli)
endif()
foreach(folder IN LISTS BITFOLD_FOLDERS)
  add_subdirectory(${folder})
  # Sanitized tests spend their time in the runtime, and optimizing the rest would triple its build.
  if(folder STREQUAL runtime_min AND CMAKE_BUILD_TYPE STREQUAL Check AND BITFOLD_TESTS)
    add_compile_options(-O0)
  endif()
endforeach()

if(BITFOLD_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
if(NOT BITFOLD_RUNTIME_ONLY)
  add_subdirectory(fuzz)
endif()
if(BITFOLD_PYTHON)
  add_subdirectory(python)
endif()

include(cmake/Install.cmake)
