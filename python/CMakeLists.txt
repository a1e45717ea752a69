if(WIN32)
    set(TENSORLIFT_WINDOWS_PYTHON "" CACHE PATH "The folder of a Python for Windows, 3.10 or later")
    set(Python_EXECUTABLE ${TENSORLIFT_WINDOWS_PYTHON}/python.exe)
    set(python_headers ${TENSORLIFT_WINDOWS_PYTHON}/include)
else()
    find_package(Python 3.10 REQUIRED COMPONENTS Interpreter)
    execute_process(COMMAND ${Python_EXECUTABLE} -c "import sysconfig; print(sysconfig.get_path('include'), end='')"
                    OUTPUT_VARIABLE python_headers COMMAND_ERROR_IS_FATAL ANY)
endif()
if(NOT EXISTS ${python_headers}/Python.h)
    message(FATAL_ERROR "${Python_EXECUTABLE} has no Python.h in ${python_headers}. Install python3-dev.")
endif()

file(GLOB native_sources CONFIGURE_DEPENDS native/*.c)
add_library(tensorlift_python MODULE ${native_sources})
target_include_directories(tensorlift_python SYSTEM PRIVATE ${python_headers})
target_compile_definitions(tensorlift_python PRIVATE Py_LIMITED_API=0x030A0000)
target_link_libraries(tensorlift_python PRIVATE tensorlift)
target_link_options(tensorlift_python PRIVATE ${extension_options})
set_target_properties(tensorlift_python PROPERTIES PREFIX "" OUTPUT_NAME _native SUFFIX .abi3.so)
if(WIN32)
    target_compile_definitions(tensorlift_python PRIVATE MS_WIN64) # which pyconfig.h works out only for MSVC
    target_link_libraries(tensorlift_python PRIVATE ${TENSORLIFT_WINDOWS_PYTHON}/python3.dll)
    set_target_properties(tensorlift_python PROPERTIES SUFFIX .pyd)

    # A DLL is found beside what needs it, so the command has a copy too.
    install(FILES $<TARGET_FILE:tensorlift> DESTINATION tensorlift COMPONENT runtime)
endif()

if(SKBUILD)
    # pyproject.toml sends the library to tensorlift/lib, and the command to tensorlift/bin.
    set_target_properties(tensorlift_python PROPERTIES INSTALL_RPATH "${origin}/lib")
    install(TARGETS tensorlift_python LIBRARY DESTINATION tensorlift COMPONENT runtime)

    # The wheel carries these libraries, so it carries their terms: from the pinned release, Debian or Fedora.
    foreach(name jansson xxHash)
        string(TOLOWER ${name} lower)
        find_file(${name}_terms NAMES LICENSE copyright NO_DEFAULT_PATH NO_CMAKE_FIND_ROOT_PATH
                  PATHS ${PROJECT_BINARY_DIR}/deps/${name}-*
                  /usr/share/doc/lib${lower}-dev /usr/share/licenses/${lower}*)
        if(${name}_terms)
            file(REAL_PATH ${${name}_terms} terms)
            install(FILES ${terms} DESTINATION tensorlift/lib RENAME ${name}.LICENSE COMPONENT runtime)
        endif()
    endforeach()
else()
    # Beside the sources, so that PYTHONPATH=python works. The paths are relative, so that the checkout can move.
    set(package ${CMAKE_CURRENT_SOURCE_DIR}/tensorlift)
    if(TENSORLIFT_SANITIZE)
        include(sanitized.cmake)
    endif()
    file(RELATIVE_PATH build_folder ${package} ${PROJECT_BINARY_DIR})
    set_target_properties(tensorlift_python PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${package} BUILD_WITH_INSTALL_RPATH ON
                                                       INSTALL_RPATH "${origin}/${build_folder}")
    file(MAKE_DIRECTORY ${package}/bin)
    file(CREATE_LINK ../${build_folder}/tensorlift ${package}/bin/tensorlift SYMBOLIC)
endif()
