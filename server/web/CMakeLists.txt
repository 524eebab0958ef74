# The HTTP server, for the dashboard and the metrics.

# Compiles the dashboard's files into the program, as raw string literals.
file(GLOB files CONFIGURE_DEPENDS dashboard/*)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${files})
set(dashboard_files "")
foreach(file ${files})
  get_filename_component(name ${file} NAME)
  file(READ ${file} contents)
  string(APPEND dashboard_files "{\"${name}\", R\"asset(${contents})asset\"},\n")
endforeach()
configure_file(assets.cc.in assets.cc @ONLY)
set_source_files_properties(${CMAKE_CURRENT_BINARY_DIR}/assets.cc PROPERTIES
  SKIP_UNITY_BUILD_INCLUSION ON)

gradsync_library(gradsync_web
  SOURCES http_server.cc pages.cc ${CMAKE_CURRENT_BINARY_DIR}/assets.cc
  PUBLIC gradsync_service
  PRIVATE OpenSSL::SSL PkgConfig::libevent)

gradsync_library(gradsync_daemon_site
  SOURCES daemon_site.cc metrics.cc
  PUBLIC gradsync_web
  PRIVATE ${PROMETHEUS_CORE_LIBRARY})
