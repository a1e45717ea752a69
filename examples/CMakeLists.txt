# Builds against an installed Tensorlift: cmake -S examples -B build-examples -DCMAKE_PREFIX_PATH=PREFIX
cmake_minimum_required(VERSION 3.24)
project(tensorlift_examples LANGUAGES C)

find_package(tensorlift 0.1 REQUIRED)

add_executable(load load.c)
target_link_libraries(load PRIVATE tensorlift::tensorlift)
