# fuzz_NAME.c becomes the program fuzz/NAME; tools/fuzz.mk runs them.
set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all -fno-omit-frame-pointer)

# Only the parsers are instrumented, which keeps the build short. The rest is there for the linker to choose from.
get_target_property(rest tensorlift_objects SOURCES)
set(parsers ${rest})
set(parsing "/base/(builder|dtype|error|name_table|redact|size|text)|/format/|/checkpoint/(folder|predictor|select|unpack)|/kv/format"
            "/codec/lossless|/quant/cpu_plain|/quant/plan|/quant/run|/launch/record"
            "/doctor/model_paths|/launch/allocator_policy|/device/(catalog|choose)|/engine/settings|/linux/(cgroup|gds|mount|topology)|/storage/(environment|framed|location|sum_file)"
            "/cache/(index|listing|metadata)|/gds/conditions|/http/(checksums|connection|response|url)|/s3/(protocol|s3|settings)|/hub/(api|url)")
list(JOIN parsing | parsing)
list(FILTER parsers INCLUDE REGEX ${parsing})
list(FILTER rest EXCLUDE REGEX ${parsing})
list(APPEND parsers cli/flags.c cli/json.c cli/output.c cli/settings.c)
list(APPEND rest cli/os/posix.c)
list(TRANSFORM parsers PREPEND ${PROJECT_SOURCE_DIR}/)
list(TRANSFORM rest PREPEND ${PROJECT_SOURCE_DIR}/)

add_library(fuzzed STATIC ${parsers} ${rest})
set(guidance -fsanitize=fuzzer-no-link -fno-sanitize-coverage=stack-depth) # which varies with the stack's address
set_source_files_properties(${parsers} PROPERTIES COMPILE_OPTIONS "${sanitizers};${guidance}")
set_source_files_properties(${rest} PROPERTIES COMPILE_OPTIONS "-O0;-g0;-Wno-psabi")
set_property(SOURCE ${PROJECT_SOURCE_DIR}/src/codec/quant/cpu_plain.c APPEND PROPERTY COMPILE_OPTIONS ${quant_options})
set_property(SOURCE ${PROJECT_SOURCE_DIR}/src/base/checksum_avx2.c APPEND PROPERTY COMPILE_OPTIONS -mavx2)
set_property(SOURCE ${PROJECT_SOURCE_DIR}/src/base/checksum_avx512.c APPEND PROPERTY COMPILE_OPTIONS -mavx512f)
target_include_directories(fuzzed PUBLIC $<TARGET_PROPERTY:tensorlift_objects,INCLUDE_DIRECTORIES>)
target_link_libraries(fuzzed PUBLIC $<TARGET_PROPERTY:tensorlift_objects,LINK_LIBRARIES>)

add_library(fuzz_harness OBJECT frames.c harness.c tables.c world.c)
target_link_libraries(fuzz_harness PUBLIC fuzzed)
target_include_directories(fuzz_harness PUBLIC ${PROJECT_SOURCE_DIR}/tests)
target_compile_options(fuzz_harness PUBLIC ${sanitizers})
# At a fixed address, a seed gives the same run each time.
target_link_options(fuzz_harness PUBLIC ${sanitizers} -fsanitize=fuzzer -no-pie)

# Each function that a source defines as __wrap_NAME takes the place of NAME.
function(link_wrappers target source)
    set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${source})
    file(READ ${source} text)
    string(REGEX MATCHALL "__wrap_[a-z_0-9]+" names "${text}")
    list(TRANSFORM names REPLACE __wrap_ LINKER:--wrap=)
    target_link_options(${target} PUBLIC ${names})
endfunction()
link_wrappers(fuzz_harness world.c)

add_custom_target(fuzzers)
file(GLOB targets CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} fuzz_*.c)
foreach(source IN LISTS targets)
    string(REGEX REPLACE "fuzz_(.*)\\.c" "\\1" name ${source})
    add_executable(fuzz_${name} ${source})
    target_link_libraries(fuzz_${name} PRIVATE fuzz_harness)
    link_wrappers(fuzz_${name} ${source})
    set_target_properties(fuzz_${name} PROPERTIES OUTPUT_NAME ${name} RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/fuzz)
    add_dependencies(fuzzers fuzz_${name})
endforeach()
target_sources(fuzz_remote PRIVATE replay.c)
link_wrappers(fuzz_remote replay.c)
target_sources(fuzz_words PRIVATE command.c)
link_wrappers(fuzz_words command.c)
