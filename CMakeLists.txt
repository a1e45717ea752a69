cmake_minimum_required(VERSION 3.24)

file(STRINGS include/tensorlift/base.h version_line REGEX "#define TL_VERSION ")
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" version "${version_line}")
project(tensorlift VERSION ${version} LANGUAGES C DESCRIPTION "Moves tensors between storage and GPUs")

option(TENSORLIFT_TESTS "Build the tests, the mock drivers and the benchmarks" OFF)
option(TENSORLIFT_FUZZ "Build the fuzzers, which takes clang" OFF)
option(TENSORLIFT_PYTHON "Build the Python extension" OFF)
option(TENSORLIFT_SELF_CONTAINED "Install jansson and xxHash with the library, as a wheel needs" OFF)
option(TENSORLIFT_WERROR "Treat warnings as errors" OFF)
option(TENSORLIFT_PORTABLE "Leave out every call that only Linux has, as other systems always do" OFF)
set(TENSORLIFT_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined")

if(NOT CMAKE_BUILD_TYPE)
    set(CMAKE_BUILD_TYPE RelWithDebInfo CACHE STRING "" FORCE)
endif()
set(CMAKE_C_STANDARD 11)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_BUILD_RPATH_USE_ORIGIN ON) # so that the build folder can be moved
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

# The system's own code is in src/os/${os}/, cli/os/${os}.c and cmake/${os}.cmake.
if(WIN32)
    set(os windows)
else()
    set(os posix)
endif()

include(GNUInstallDirs)
include(cmake/${os}.cmake)
include(cmake/dependencies.cmake)

if(TENSORLIFT_SANITIZE)
    add_compile_options(-fsanitize=${TENSORLIFT_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer)
    add_link_options(-fsanitize=${TENSORLIFT_SANITIZE})
endif()
add_compile_definitions(_GNU_SOURCE _FILE_OFFSET_BITS=64)
add_compile_options(-Wall -Wextra -Wshadow -Wconversion -Wstrict-prototypes -Wmissing-prototypes -Wvla -Wformat=2
                    $<$<BOOL:${TENSORLIFT_WERROR}>:-Werror>)

# The tests link these objects, to reach what the library hides.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR} src/*.c)
list(FILTER sources EXCLUDE REGEX "^src/os/(${unused_os_sources})")
list(FILTER sources EXCLUDE REGEX "^src/codec/kernels/") # `make kernels` builds these
add_library(tensorlift_objects OBJECT ${sources})
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
    set_source_files_properties(src/base/checksum_avx2.c PROPERTIES COMPILE_OPTIONS "-mavx2;-O2") # -O3 is slower
    set_source_files_properties(src/base/checksum_avx512.c PROPERTIES COMPILE_OPTIONS "-mavx512f;-O2")
endif()
# A fused multiply-add would round once where a scheme's own library rounds twice. No vector is ever passed.
set(quant_options -ffp-contract=off -Wno-psabi)
set_source_files_properties(src/codec/quant/cpu_plain.c src/codec/quant/cpu_avx2.c PROPERTIES COMPILE_OPTIONS "${quant_options}")
target_include_directories(tensorlift_objects PUBLIC include src)
target_link_libraries(tensorlift_objects PUBLIC deps::jansson deps::xxhash deps::curl deps::vulkan Threads::Threads
                                                ${CMAKE_DL_LIBS} m ${os_libraries})
target_compile_definitions(tensorlift_objects PRIVATE TL_BUILDING_DLL)

add_library(tensorlift SHARED)
add_library(tensorlift::tensorlift ALIAS tensorlift)
target_link_libraries(tensorlift PRIVATE $<BUILD_INTERFACE:tensorlift_objects>)
target_include_directories(tensorlift PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
                                             $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_link_options(tensorlift PRIVATE ${export_options})
# Public structs may grow in a minor release, so a program built for another one must fail to load.
set_target_properties(tensorlift PROPERTIES SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR}
    LINK_DEPENDS ${PROJECT_SOURCE_DIR}/src/tensorlift.map)

file(GLOB command_sources CONFIGURE_DEPENDS cli/*.c cli/os/${os}.c cli/os/${os}.rc)
add_executable(tensorlift_command ${command_sources})
target_link_libraries(tensorlift_command PRIVATE tensorlift m ${CMAKE_DL_LIBS})
set_target_properties(tensorlift_command PROPERTIES OUTPUT_NAME tensorlift)

# `tensorlift run` finds Python's start-up hook from the command's own folder, so that either tree can be moved.
set(autopatch_source ${PROJECT_SOURCE_DIR}/python/tensorlift/_autopatch)
set(autopatch_installed tensorlift/python/_autopatch)
file(RELATIVE_PATH from_build ${PROJECT_BINARY_DIR} ${autopatch_source})
file(RELATIVE_PATH from_bin ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_DATADIR}/${autopatch_installed})
target_compile_definitions(tensorlift_command PRIVATE BUILT_AUTOPATCH="${from_build}" INSTALLED_AUTOPATCH="${from_bin}")

include(cmake/install.cmake)

if(TENSORLIFT_PYTHON)
    add_subdirectory(python)
endif()

if(TENSORLIFT_TESTS)
    enable_testing()
    add_subdirectory(tests)
endif()

if(TENSORLIFT_FUZZ)
    add_subdirectory(tests/system/fuzz)
endif()

if(TENSORLIFT_TESTS AND NOT WIN32)
    # bench/NAME.c becomes the target bench_NAME and the program bench/NAME.
    file(GLOB bench_sources CONFIGURE_DEPENDS bench/*.c)
    foreach(source IN LISTS bench_sources)
        cmake_path(GET source STEM name)
        add_executable(bench_${name} ${source})
        target_link_libraries(bench_${name} PRIVATE tensorlift_objects)
        set_target_properties(bench_${name} PROPERTIES OUTPUT_NAME ${name} RUNTIME_OUTPUT_DIRECTORY bench)
    endforeach()
    find_package(PkgConfig QUIET)
    if(PkgConfig_FOUND)
        pkg_check_modules(FUSE QUIET IMPORTED_TARGET fuse3>=3.12)
    endif()
    if(FUSE_FOUND)
        target_link_libraries(bench_slowfs PRIVATE PkgConfig::FUSE)
    else()
        message(STATUS "Without libfuse3-dev there is no modelled volume, and the tests that mount one will skip")
        set_target_properties(bench_slowfs PROPERTIES EXCLUDE_FROM_ALL ON)
    endif()
elseif(NOT WIN32) # for `make demo`
    add_executable(bench_demo EXCLUDE_FROM_ALL bench/demo.c)
    target_link_libraries(bench_demo PRIVATE tensorlift m)
    set_target_properties(bench_demo PROPERTIES OUTPUT_NAME demo RUNTIME_OUTPUT_DIRECTORY bench)
endif()
