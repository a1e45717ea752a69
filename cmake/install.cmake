# Two components: "runtime" is the library and the command, "development" what it takes to build against them.
# Everything finds the rest by relative paths, so an installed tree can be moved.
include(CMakePackageConfigHelpers)

file(RELATIVE_PATH bin_to_lib ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
set_target_properties(tensorlift_command PROPERTIES INSTALL_RPATH "${origin}/${bin_to_lib}")

install(TARGETS tensorlift EXPORT tensorlift LIBRARY COMPONENT runtime NAMELINK_COMPONENT development
        RUNTIME COMPONENT runtime ARCHIVE COMPONENT development)
install(TARGETS tensorlift_command RUNTIME COMPONENT runtime)
if(NOT SKBUILD) # a wheel has it in the package
    install(FILES ${autopatch_source}/sitecustomize.py DESTINATION ${CMAKE_INSTALL_DATADIR}/${autopatch_installed}
            COMPONENT runtime)
endif()

# A distribution's static libraries are not built to go inside a shared one, so its shared ones travel beside ours,
# under the names that the loader asks for. A pinned release is already inside.
if(TENSORLIFT_SELF_CONTAINED)
    set_target_properties(tensorlift PROPERTIES INSTALL_RPATH "${origin}")
    foreach(name jansson xxhash)
        string(TOUPPER ${name} prefix)
        if(NOT TARGET ${name})
            file(REAL_PATH ${${prefix}_LIBRARY} file)
            string(REGEX MATCH "lib${name}\\.so\\.[0-9]+" soname ${file})
            if(soname)
                install(FILES ${file} TYPE LIB RENAME ${soname} COMPONENT runtime)
            endif()
        endif()
    endforeach()
endif()

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/tensorlift)
install(DIRECTORY include/tensorlift TYPE INCLUDE COMPONENT development)
install(EXPORT tensorlift NAMESPACE tensorlift:: FILE tensorlift-config.cmake DESTINATION ${package_folder}
        COMPONENT development)
write_basic_package_version_file(tensorlift-config-version.cmake COMPATIBILITY SameMajorVersion)
install(FILES ${PROJECT_BINARY_DIR}/tensorlift-config-version.cmake DESTINATION ${package_folder}
        COMPONENT development)

file(RELATIVE_PATH pkgconfig_to_include ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(cmake/tensorlift.pc.in tensorlift.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/tensorlift.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig COMPONENT development)
