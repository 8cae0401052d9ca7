bitfold_library(converter PUBLIC bitfold::passes PRIVATE bitfold_mnn_schema)

find_package(nlohmann_json REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(LIBZIP REQUIRED IMPORTED_TARGET GLOBAL libzip)
target_link_libraries(bitfold_converter PRIVATE nlohmann_json::nlohmann_json PkgConfig::LIBZIP)
target_link_libraries(bitfold_converter PRIVATE bitfold_onnx_schema)

find_package(ZLIB REQUIRED)
target_link_libraries(bitfold_converter PRIVATE bitfold_paddle_schema bitfold_mindspore_schema ZLIB::ZLIB)
