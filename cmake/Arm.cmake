# Cross-compiles for 64-bit Arm, with the libraries that scripts/arm-root unpacked into $BITFOLD_ARM_ROOT.
set(CMAKE_SYSTEM_NAME Linux)
set(CMAKE_SYSTEM_PROCESSOR aarch64)
set(CMAKE_CXX_COMPILER aarch64-linux-gnu-g++)
set(CMAKE_PREFIX_PATH $ENV{BITFOLD_ARM_ROOT}/usr)
set(CMAKE_CROSSCOMPILING_EMULATOR qemu-aarch64 -L $ENV{BITFOLD_ARM_ROOT})
