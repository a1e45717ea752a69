file(GLOB support_sources CONFIGURE_DEPENDS support/*.c support/${os}/machine.c)
if(WIN32)
    include(c/windows/posix.cmake)
    list(FILTER support_sources EXCLUDE REGEX gds_machine)
endif()
add_library(test_support STATIC ${support_sources})
target_include_directories(test_support PUBLIC .)
target_link_libraries(test_support PUBLIC tensorlift_objects deps::cmocka)

# tests/c/LAYER/test_NAME.c becomes the program and the test LAYER_NAME.
file(GLOB test_sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/c c/*/test_*.c)
if(TENSORLIFT_PORTABLE)
    list(REMOVE_ITEM test_sources os/test_cgroup.c storage/test_cufile.c storage/test_gds.c
                                  storage/test_gds_conditions.c kv/test_gds.c)
endif()
if(WIN32)
    list(FILTER test_sources EXCLUDE REGEX "cgroup|gds|cufile")
    add_test(NAME linux_alone COMMAND ${CMAKE_COMMAND} -E echo "skipped: Windows has no control groups and no cuFile")
    set_tests_properties(linux_alone PROPERTIES SKIP_REGULAR_EXPRESSION skipped)
else()
    list(FILTER test_sources EXCLUDE REGEX "^windows/")
endif()
set(timeout 300)
if(CMAKE_CROSSCOMPILING OR TENSORLIFT_SANITIZE)
    set(timeout 1200)
endif()
foreach(source IN LISTS test_sources)
    string(REGEX REPLACE "(.*)/test_(.*)\\.c" "\\1_\\2" name ${source})
    add_executable(${name} c/${source})
    target_link_libraries(${name} PRIVATE test_support)
    add_test(NAME ${name} COMMAND ${name})
    set_tests_properties(${name} PROPERTIES TIMEOUT ${timeout})
endforeach()

file(GLOB conformance_sources CONFIGURE_DEPENDS c/device/conformance/*.c)
target_sources(device_conformance PRIVATE ${conformance_sources})
target_sources(device_vulkan PRIVATE c/device/vulkan_host.c)
target_sources(properties_transfers PRIVATE c/properties/blocks.c c/properties/checkpoints.c c/properties/model.c
                                            c/properties/streams.c c/device/conformance/runner.c)
file(GLOB kernel_sources CONFIGURE_DEPENDS ../src/codec/kernels/lossless*.c ../src/codec/kernels/rows.c)
target_sources(codec_kernels PRIVATE c/device/conformance/runner.c c/device/conformance/busy_stream.c c/codec/emulator.c ${kernel_sources})
set_source_files_properties(${kernel_sources} PROPERTIES COMPILE_OPTIONS -fno-strict-aliasing)
file(GLOB quant_kernel_sources CONFIGURE_DEPENDS ../src/codec/kernels/dequantize*.c)
target_sources(codec_dequantize PRIVATE c/device/conformance/runner.c c/codec/emulator.c ${quant_kernel_sources})
set_source_files_properties(${quant_kernel_sources} PROPERTIES COMPILE_OPTIONS "-fno-strict-aliasing;${quant_options}")
set_target_properties(codec_kernels codec_dequantize PROPERTIES ENABLE_EXPORTS ON) # the emulator finds kernels by name
foreach(name codec_lossless stored_samples)
    target_compile_definitions(${name} PRIVATE STORED_SAMPLES="${CMAKE_CURRENT_SOURCE_DIR}/contracts/stored")
endforeach()
target_sources(kv_blocks PRIVATE c/device/conformance/runner.c c/device/conformance/busy_stream.c)

# tests/contracts/docs compiles these together with the guides' code. The target tells clang-tidy how.
file(GLOB caller_sources CONFIGURE_DEPENDS contracts/docs/callers/*.c)
add_library(docs_callers OBJECT EXCLUDE_FROM_ALL ${caller_sources})
target_link_libraries(docs_callers PRIVATE tensorlift deps::vulkan)

# The mock CUDA and HIP drivers, under the real ones' names, in tests/standin/, which LD_LIBRARY_PATH can name.
file(GLOB codec_sources CONFIGURE_DEPENDS ../src/codec/*.c)
add_library(mock_codecs OBJECT ${codec_sources} ../src/codec/quant/run.c ../src/codec/quant/cpu_plain.c ../src/codec/quant/cpu_avx2.c)
target_compile_options(mock_codecs PRIVATE ${quant_options})
target_include_directories(mock_codecs PRIVATE ../include ../src)
function(add_mock_driver name library version is_hip)
    add_library(${name} SHARED support/mock/api.c support/mock/cards.c support/mock/controls.c support/mock/memory.c support/mock/streams.c
                               support/mock/kernels.c $<TARGET_OBJECTS:mock_codecs>)
    target_include_directories(${name} PRIVATE ../include ../src)
    target_compile_definitions(${name} PRIVATE MOCK_HIP=${is_hip})
    target_link_libraries(${name} PRIVATE Threads::Threads)
    set_target_properties(${name} PROPERTIES OUTPUT_NAME ${library} SUFFIX .so.${version}
                                             LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/standin)
    add_dependencies(test_support ${name})
endfunction()
add_mock_driver(mock_cuda cuda 1 0)
add_mock_driver(mock_hip amdhip64 7 1)

# The library declares what it calls; where a vendor's header is installed, a test compares the two.
find_path(CUDA_HEADERS cuda.h PATHS /usr/local/cuda/include ENV CUDA_HOME PATH_SUFFIXES include)
find_path(HIP_HEADERS hip/hip_runtime_api.h PATHS /opt/rocm/include)
target_include_directories(device_cuda SYSTEM PRIVATE $<$<BOOL:${CUDA_HEADERS}>:${CUDA_HEADERS}>)
target_include_directories(device_hip SYSTEM PRIVATE $<$<BOOL:${HIP_HEADERS}>:${HIP_HEADERS}>)

# A test that makes the system layer fail defines __wrap_NAME for each of these functions.
function(wrap_functions test)
    list(TRANSFORM ARGN PREPEND LINKER:--wrap=)
    target_link_options(${test} PRIVATE ${ARGN})
endfunction()
wrap_functions(checkpoint_checkpoint storage_read_bytes)
wrap_functions(checkpoint_save_faults os_file_create os_file_reserve os_file_sync os_folder_sync os_file_flush
                                      os_file_link os_path_link os_path_rename os_path_remove)
wrap_functions(kv_zero_copy os_file_map)
wrap_functions(storage_cache os_file_write os_now os_wait_until)
wrap_functions(storage_file_version os_descriptor_limit)
wrap_functions(engine_watchdog os_mount_table_checksum)
wrap_functions(stream_compression pace_add)
wrap_functions(stream_streamer os_ram_now os_file_cached)
wrap_functions(kv_faults os_file_open os_file_read os_file_write os_file_reserve os_file_flush os_file_mount
                         os_file_cached os_folder_list os_folder_space os_path_stat os_path_remove os_date)

if(WIN32)
    include(c/windows/mocks.cmake)
    return()
endif()

if(NOT TENSORLIFT_PORTABLE)
    file(GLOB soak_sources CONFIGURE_DEPENDS system/soak/*.c)
    add_executable(soak_on_gpu ${soak_sources})
    target_link_libraries(soak_on_gpu PRIVATE test_support)
endif()

# The mock Vulkan loader and cuFile go beside the drivers.
function(add_mock name source file_name folder)
    add_library(${name} SHARED support/mock/${source})
    target_include_directories(${name} PRIVATE ../include ../src)
    target_link_libraries(${name} PRIVATE deps::vulkan Threads::Threads ${CMAKE_DL_LIBS})
    set_target_properties(${name} PROPERTIES OUTPUT_NAME ${file_name} PREFIX "" SUFFIX ""
                                             LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/${folder})
    add_dependencies(test_support ${name})
endfunction()
add_mock(mock_vulkan vulkan.c libvulkan.so.1 standin)
add_mock(mock_cufile cufile.c libcufile.so.0 standin)
add_mock(mock_old_cufile cufile.c libcufile.so.0 standin/old)
target_compile_definitions(mock_old_cufile PRIVATE MOCK_OLD)

include(system/faults/faults.cmake)

# From the CUDA toolkit, conda-forge's libcufile-dev, or the wheel that comes with PyTorch.
file(GLOB cufile_places $ENV{CONDA_PREFIX}/targets/*/include
     ${PROJECT_SOURCE_DIR}/.venv/lib/python3*/site-packages/nvidia/*/include)
find_path(CUFILE_HEADERS cufile.h PATHS ${CUDA_HEADERS} ${cufile_places})
if(TARGET storage_cufile)
    target_compile_definitions(storage_cufile PRIVATE CUFILE_HEADERS="${CUFILE_HEADERS}")
    target_include_directories(storage_cufile SYSTEM PRIVATE $<$<BOOL:${CUFILE_HEADERS}>:${CUFILE_HEADERS}>
                                                             $<$<BOOL:${CUDA_HEADERS}>:${CUDA_HEADERS}>)
endif()
