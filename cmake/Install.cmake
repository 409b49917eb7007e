# What `cmake --install`, CPack and the wheel hold. No installed file names its own prefix.

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(headers ${PROJECT_SOURCE_DIR}/runtime/include)
add_library(attnc::attnc ALIAS attnc)
# The C API only grows within a major version, since its structs carry their sizes.
set_target_properties(attnc PROPERTIES
  VERSION ${PROJECT_VERSION}
  SOVERSION ${PROJECT_VERSION_MAJOR}
  INTERFACE_INCLUDE_DIRECTORIES $<BUILD_INTERFACE:${headers}>)

attnc_link_portably(attnc attnc-cli attnc-opt)
install(TARGETS attnc EXPORT attnc INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(TARGETS attnc-cli attnc-opt)
install(DIRECTORY ${headers}/attnc TYPE INCLUDE)
install(FILES LICENSE TYPE DOC)

set(package ${CMAKE_INSTALL_LIBDIR}/cmake/attnc)
install(EXPORT attnc NAMESPACE attnc:: FILE attnc-config.cmake DESTINATION ${package})
write_basic_package_version_file(attnc-config-version.cmake COMPATIBILITY SameMajorVersion)
install(FILES ${PROJECT_BINARY_DIR}/attnc-config-version.cmake DESTINATION ${package})

file(RELATIVE_PATH pkgconfig_to_headers ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig
     ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(cmake/attnc.pc.in attnc.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/attnc.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)

# These go inside the Python package. A wheel can't hold links, so the library has one name.
install(TARGETS attnc-cli RUNTIME DESTINATION bin COMPONENT wheel EXCLUDE_FROM_ALL)
install(PROGRAMS $<TARGET_FILE:attnc> RENAME libattnc.so DESTINATION lib
        COMPONENT wheel EXCLUDE_FROM_ALL)

set(CPACK_GENERATOR TGZ)
set(CPACK_SYSTEM_NAME linux-${CMAKE_SYSTEM_PROCESSOR})
set(CPACK_PACKAGE_DIRECTORY ${PROJECT_BINARY_DIR}/dist)
set(CPACK_STRIP_FILES ON)
include(CPack)
