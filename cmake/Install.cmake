# Installs the program and the embeddable runtime, and describes the Debian package.
include(GNUInstallDirs)
include(CMakePackageConfigHelpers)

set(include_folder ${CMAKE_INSTALL_INCLUDEDIR}/bitfold)
set(config_folder ${CMAKE_INSTALL_LIBDIR}/cmake/bitfold)

target_include_directories(bitfold_operators_schema INTERFACE $<INSTALL_INTERFACE:${include_folder}>)
target_compile_features(bitfold_operators_schema INTERFACE cxx_std_20)
target_link_options(bitfold_runtime_min INTERFACE $<INSTALL_INTERFACE:-Wl,--gc-sections>)
install(TARGETS bitfold_operators_schema bitfold_graph bitfold_encoder bitfold_runtime_min EXPORT bitfold)
install(EXPORT bitfold NAMESPACE bitfold:: FILE bitfoldTargets.cmake DESTINATION ${config_folder})
write_basic_package_version_file(bitfoldConfigVersion.cmake COMPATIBILITY SameMinorVersion)
install(FILES cmake/bitfoldConfig.cmake ${PROJECT_BINARY_DIR}/bitfoldConfigVersion.cmake DESTINATION ${config_folder})

install(DIRECTORY graph DESTINATION ${include_folder} FILES_MATCHING PATTERN *.h)
install(FILES encoder/bfm.h DESTINATION ${include_folder}/encoder)
install(FILES runtime_min/session.h runtime_min/threads.h DESTINATION ${include_folder}/runtime_min)
install(FILES ${PROJECT_BINARY_DIR}/schemas/operators_generated.h DESTINATION ${include_folder}/schemas)
install(FILES LICENSE TYPE DOC)

if(BITFOLD_RUNTIME_ONLY)
  return()
endif()

install(TARGETS bitfold_cli)
install(DIRECTORY docs/ TYPE DOC)
install(DIRECTORY schemas DESTINATION ${CMAKE_INSTALL_DATADIR}/bitfold FILES_MATCHING PATTERN *.json)

set(CPACK_GENERATOR DEB)
set(CPACK_PACKAGE_CONTACT "The bitfold project")
set(CPACK_STRIP_FILES ON)
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION science)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
# Needed only to build against bitfold::runtime_min.
set(CPACK_DEBIAN_PACKAGE_RECOMMENDS "libflatbuffers-dev, libfmt-dev, libhwy-dev, libtbb-dev")
include(CPack)
