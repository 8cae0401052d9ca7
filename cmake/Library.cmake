# Keeps out of unity batches the sources that compile themselves once per instruction set.
function(bitfold_compile_kernels_alone)
  foreach(source IN LISTS ARGN)
    file(STRINGS ${source} includes_itself REGEX "^#(include .hwy/foreach_target.h|define HWY_TARGET_INCLUDE)")
    if(includes_itself)
      set_source_files_properties(${source} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
    endif()
  endforeach()
endfunction()

# Makes the library bitfold::<name> from every source under the current folder. Other arguments are what it links.
function(bitfold_library name)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cc)
  bitfold_compile_kernels_alone(${sources})
  add_library(bitfold_${name} STATIC ${sources} ${PROJECT_SOURCE_DIR}/cmake/empty.cc)
  add_library(bitfold::${name} ALIAS bitfold_${name})
  set_target_properties(bitfold_${name} PROPERTIES EXPORT_NAME ${name})
  target_link_libraries(bitfold_${name} ${ARGN})
endfunction()
