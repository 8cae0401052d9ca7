if(BITFOLD_FUZZ)
  add_executable(bitfold_fuzz main.cc targets.cc)
  target_link_libraries(bitfold_fuzz PRIVATE bitfold::pipeline -fsanitize=fuzzer)
endif()

# The targets run on one thread, and ThreadSanitizer does not let them replace operator new.
if(BITFOLD_TESTS AND NOT CMAKE_CXX_FLAGS MATCHES "-fsanitize=thread")
  add_executable(fuzz_tests findings_test.cc targets.cc)
  target_compile_options(fuzz_tests PRIVATE -O0)
  target_link_libraries(fuzz_tests PRIVATE bitfold_test_support bitfold::pipeline)
  add_test(NAME fuzz COMMAND fuzz_tests WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
endif()
