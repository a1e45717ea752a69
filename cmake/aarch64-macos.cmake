# A toolchain file: compiles and links for Apple silicon on any system, with the clang, the headers and the list of
# libSystem's symbols that come in the ziglang package. `make build-macos` puts that in the build folder.
set(CMAKE_SYSTEM_NAME Darwin)
set(CMAKE_SYSTEM_PROCESSOR arm64)

file(GLOB zig ${ZIG_FOLDER}/lib/python3*/site-packages/ziglang/zig)
list(APPEND CMAKE_TRY_COMPILE_PLATFORM_VARIABLES ZIG_FOLDER)
set(CMAKE_C_COMPILER ${zig} cc -target aarch64-macos.13.0)
set(CMAKE_C_ARCHIVE_CREATE "${zig} ar qcs <TARGET> <OBJECTS>")
set(CMAKE_C_ARCHIVE_FINISH "")
set(CMAKE_INSTALL_NAME_TOOL false) # CMake insists on one, which only installing would run

set(CMAKE_FIND_ROOT_PATH ${CMAKE_BINARY_DIR}/libraries)
set(CMAKE_FIND_ROOT_PATH_MODE_INCLUDE ONLY)
set(CMAKE_FIND_ROOT_PATH_MODE_LIBRARY ONLY)
set(CMAKE_FIND_ROOT_PATH_MODE_PROGRAM NEVER)
