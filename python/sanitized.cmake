# A sanitized extension loads only into an interpreter that has the sanitizer's runtime, so it stays in the build
# folder: `package` becomes a folder of links to the sources, and python/python starts such an interpreter.
file(GLOB members CONFIGURE_DEPENDS RELATIVE ${package} ${package}/*)
list(FILTER members EXCLUDE REGEX "^(bin|__pycache__|_native\\..*so)$")
set(package ${CMAKE_CURRENT_BINARY_DIR}/tensorlift)
file(MAKE_DIRECTORY ${package})
foreach(member IN LISTS members)
    file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/tensorlift/${member} ${package}/${member} SYMBOLIC)
endforeach()

# The runtime can intercept PyTorch's exceptions only if the C++ library is there from the start.
if(TENSORLIFT_SANITIZE MATCHES thread)
    set(runtime libtsan.so)
else()
    set(runtime libasan.so)
endif()
execute_process(COMMAND ${CMAKE_C_COMPILER} -print-file-name=${runtime} OUTPUT_VARIABLE runtime
                OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
file(GENERATE OUTPUT python CONTENT
"#!/bin/sh
export LD_PRELOAD='${runtime} libstdc++.so.6' PYTHONMALLOC=malloc
export TENSORLIFT_TEST_SANITIZED_PYTHON='${CMAKE_CURRENT_BINARY_DIR}/python'
export LSAN_OPTIONS=detect_leaks=0 # Python frees little as it exits
exec '${Python_EXECUTABLE}' \"$@\"
" FILE_PERMISSIONS OWNER_READ OWNER_WRITE OWNER_EXECUTE GROUP_READ GROUP_EXECUTE WORLD_READ WORLD_EXECUTE)
