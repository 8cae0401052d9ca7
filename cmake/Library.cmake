# Makes the library bitfold::<name> from every source under the current folder. Other arguments are what it links.
function(bitfold_library name)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cc)
  add_library(bitfold_${name} STATIC ${sources} ${PROJECT_SOURCE_DIR}/cmake/empty.cc)
  add_library(bitfold::${name} ALIAS bitfold_${name})
  set_target_properties(bitfold_${name} PROPERTIES EXPORT_NAME ${name})
  target_link_libraries(bitfold_${name} ${ARGN})
endfunction()
