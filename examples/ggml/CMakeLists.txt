# cmake -S examples/ggml -B build-ggml -DCMAKE_PREFIX_PATH="TENSORLIFT_PREFIX;GGML_PREFIX"
cmake_minimum_required(VERSION 3.24)
project(tensorlift_ggml_example LANGUAGES C)

find_package(tensorlift 0.1 REQUIRED)
find_path(GGML_HEADERS ggml-backend.h REQUIRED)
find_library(GGML_LIBRARY ggml REQUIRED)
find_library(GGML_BASE_LIBRARY ggml-base REQUIRED)

add_executable(multiply multiply.c)
target_include_directories(multiply SYSTEM PRIVATE ${GGML_HEADERS})
target_link_libraries(multiply PRIVATE tensorlift::tensorlift ${GGML_LIBRARY} ${GGML_BASE_LIBRARY})
