# Each dependency becomes the target deps::NAME: the system's copy, else a pinned release, linked statically. With
# neither, the error names the package to install.
find_package(Threads REQUIRED)

set(TENSORLIFT_DOWNLOADS "${PROJECT_BINARY_DIR}/downloads" CACHE PATH
    "Where pinned releases are kept; put their archives there to build without a network")

# Sets `source` in the caller to the folder of the unpacked release.
function(unpack_release release url sha256 debian_package fedora_package)
    string(REGEX MATCH "\\.tar\\..z$" extension ${url})
    set(archive ${TENSORLIFT_DOWNLOADS}/${release}${extension})
    set(outcome "it has another checksum")
    if(NOT EXISTS ${archive})
        message(STATUS "Fetching ${release}, since the system has no copy")
        file(DOWNLOAD ${url} ${archive}.part STATUS status TLS_VERIFY ON INACTIVITY_TIMEOUT 30 TIMEOUT 300)
        list(POP_FRONT status code)
        if(code EQUAL 0)
            file(RENAME ${archive}.part ${archive})
        else()
            file(REMOVE ${archive}.part)
            set(outcome "${status}")
        endif()
    endif()
    if(EXISTS ${archive})
        file(SHA256 ${archive} found)
    endif()
    if(NOT found STREQUAL sha256)
        message(FATAL_ERROR "Install the package ${debian_package} (Debian, Ubuntu) or ${fedora_package} (Fedora). "
                            "The system has no copy, and ${url} could not be had as ${archive}: ${outcome}.")
    endif()
    set(source ${PROJECT_BINARY_DIR}/deps/${release})
    if(NOT EXISTS ${source})
        file(ARCHIVE_EXTRACT INPUT ${archive} DESTINATION ${PROJECT_BINARY_DIR}/deps)
    endif()
    set(source ${source} PARENT_SCOPE)
endfunction()

# With no LIBRARY, only the headers are used: the library is opened at run time. BUILD names a function that makes
# the target `NAME` from the release in `source`.
function(dependency name)
    cmake_parse_arguments(PARSE_ARGV 1 arg "" "HEADER;LIBRARY;RELEASE;URL;SHA256;BUILD" "PACKAGES")
    string(TOUPPER ${name} prefix)
    add_library(deps::${name} INTERFACE IMPORTED GLOBAL)
    find_path(${prefix}_INCLUDE_DIR ${arg_HEADER})
    if(arg_LIBRARY AND NOT (APPLE AND TENSORLIFT_SELF_CONTAINED)) # Homebrew's serve only the macOS that built them
        find_library(${prefix}_LIBRARY ${arg_LIBRARY})
    endif()

    if(${prefix}_INCLUDE_DIR AND (${prefix}_LIBRARY OR NOT arg_LIBRARY))
        target_include_directories(deps::${name} INTERFACE ${${prefix}_INCLUDE_DIR})
        target_link_libraries(deps::${name} INTERFACE ${${prefix}_LIBRARY})
        return()
    endif()
    unpack_release(${arg_RELEASE} ${arg_URL} ${arg_SHA256} ${arg_PACKAGES})
    if(arg_BUILD)
        cmake_language(CALL ${arg_BUILD} ${source})
        target_link_libraries(deps::${name} INTERFACE ${name})
    else()
        target_include_directories(deps::${name} INTERFACE ${source}/include)
    endif()
endfunction()

function(build_jansson source)
    set(CMAKE_POLICY_VERSION_MINIMUM 3.5)
    set(CMAKE_POLICY_DEFAULT_CMP0063 NEW)
    set(CMAKE_POLICY_DEFAULT_CMP0077 NEW)
    set(JANSSON_BUILD_DOCS OFF)
    set(JANSSON_EXAMPLES OFF)
    set(JANSSON_INSTALL OFF)
    set(JANSSON_WITHOUT_TESTS ON)
    add_subdirectory(${source} ${source}-build EXCLUDE_FROM_ALL)
    target_include_directories(deps::jansson INTERFACE ${source}-build/include)
endfunction()

function(build_xxhash source)
    add_library(xxhash STATIC ${source}/xxhash.c)
    target_include_directories(deps::xxhash INTERFACE ${source})
endfunction()

# cmocka's own build takes over the whole project's flags and tests.
function(build_cmocka source)
    add_library(cmocka STATIC ${source}/src/cmocka.c)
    target_include_directories(cmocka SYSTEM PUBLIC ${source}/include)
    target_compile_definitions(cmocka PRIVATE HAVE_GCC_THREAD_LOCAL_STORAGE HAVE_INTTYPES_H HAVE_SIGNAL_H
                                              HAVE_STRINGS_H HAVE_STRUCT_TIMESPEC)
    if(NOT WIN32)
        target_compile_definitions(cmocka PRIVATE HAVE_CLOCK_REALTIME HAVE_SIGLONGJMP)
    endif()
endfunction()

dependency(jansson HEADER jansson.h LIBRARY jansson PACKAGES libjansson-dev jansson-devel
    RELEASE jansson-2.14 BUILD build_jansson
    URL https://github.com/akheron/jansson/archive/v2.14.tar.gz
    SHA256 c739578bf6b764aa0752db9a2fdadcfe921c78f1228c7ec0bb47fa804c55d17b)
dependency(xxhash HEADER xxhash.h LIBRARY xxhash PACKAGES libxxhash-dev xxhash-devel
    RELEASE xxHash-0.8.1 BUILD build_xxhash
    URL https://github.com/Cyan4973/xxHash/archive/refs/tags/v0.8.1.tar.gz
    SHA256 3bb6b7d6f30c591dd65aaaff1c8b7a5b94d81687998ca9400082c739a690436c)
dependency(curl HEADER curl/curl.h PACKAGES libcurl4-openssl-dev libcurl-devel
    RELEASE curl-7.88.1
    URL https://curl.se/download/curl-7.88.1.tar.gz
    SHA256 cdb38b72e36bc5d33d5b8810f8018ece1baa29a8f215b4495e495ded82bbf3c7)
dependency(vulkan HEADER vulkan/vulkan_core.h PACKAGES libvulkan-dev vulkan-headers
    RELEASE Vulkan-Headers-1.3.275
    URL https://github.com/KhronosGroup/Vulkan-Headers/archive/refs/tags/v1.3.275.tar.gz
    SHA256 7161da645dbd33fd4ea61eec08e0d77389a640010acbf4afc00234f84df9b314)
if(TENSORLIFT_TESTS)
    dependency(cmocka HEADER cmocka.h LIBRARY cmocka PACKAGES libcmocka-dev libcmocka-devel
        RELEASE cmocka-1.1.5 BUILD build_cmocka
        URL https://cmocka.org/files/1.1/cmocka-1.1.5.tar.xz
        SHA256 f0ccd8242d55e2fd74b16ba518359151f6f8383ff8aef4976e48393f77bba8b6)
endif()
