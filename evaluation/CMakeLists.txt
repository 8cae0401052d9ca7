find_package(PkgConfig REQUIRED)
pkg_check_modules(EVALUATION_LIBRARIES REQUIRED IMPORTED_TARGET GLOBAL libcrypto libexif libturbojpeg libutf8proc libwebp stb)
bitfold_library(evaluation PUBLIC bitfold::converter bitfold::runtime_min PRIVATE PkgConfig::EVALUATION_LIBRARIES)
