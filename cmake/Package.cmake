# Installs the C++ library, for find_package(gradsync).

include(CMakePackageConfigHelpers)
set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/gradsync)

install(TARGETS gradsync EXPORT gradsync INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY ${PROJECT_SOURCE_DIR}/client/include/ ${PROJECT_SOURCE_DIR}/common/include/
  TYPE INCLUDE)
install(EXPORT gradsync NAMESPACE gradsync:: FILE gradsync-targets.cmake DESTINATION ${package_dir})

write_basic_package_version_file(gradsync-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${CMAKE_CURRENT_LIST_DIR}/gradsync-config.cmake
  ${CMAKE_CURRENT_BINARY_DIR}/gradsync-config-version.cmake DESTINATION ${package_dir})
