cmake_minimum_required(VERSION 3.25)
project(gradsync VERSION 0.1.0 LANGUAGES NONE)

option(GRADSYNC_SERVER "Build gradsyncd and gradsyncctl" ON)
option(GRADSYNC_CLIENT "Build the C++ client library" ON)
option(GRADSYNC_CUDA "Build the GPU transports where nvcc is found" ON)
option(GRADSYNC_PYTHON "Build the Python module" OFF)
option(GRADSYNC_TESTS "Build the tests and examples" OFF)
option(GRADSYNC_SANITIZE "Build with ASan and UBSan" OFF)
option(GRADSYNC_FUZZ "With GRADSYNC_SANITIZE and Clang, build the fuzzers with libFuzzer" OFF)
option(GRADSYNC_TSAN "Build with TSan, under which only protocol_test is meaningful" OFF)

include(cmake/Toolchain.cmake)
include(cmake/Dependencies.cmake)
include(GNUInstallDirs)

add_subdirectory(proto)
add_subdirectory(common)
# The coordinator's tests and benchmarks play ranks too, so these are there even without the client.
add_subdirectory(client/base EXCLUDE_FROM_ALL)
add_subdirectory(client/vote EXCLUDE_FROM_ALL)
if(GRADSYNC_SERVER)
  add_subdirectory(server)
  add_subdirectory(bench)
endif()
if(GRADSYNC_CLIENT)
  add_subdirectory(client)
endif()
if(GRADSYNC_TESTS)
  if(GRADSYNC_CLIENT)
    add_subdirectory(examples)
  endif()
  enable_testing()
  add_subdirectory(tests)
endif()
if(GRADSYNC_PYTHON)
  # This must be the last step of the installation, because it rewrites the installed programs.
  install(CODE "execute_process(COMMAND_ERROR_IS_FATAL ANY COMMAND
    [[${CMAKE_COMMAND}]] -E env [[NM=${CMAKE_NM}]] [[STRIP=${CMAKE_STRIP}]]
    [[${Python_EXECUTABLE}]] [[${PROJECT_SOURCE_DIR}/cmake/isolate_libraries.py]]
    \"\${CMAKE_INSTALL_PREFIX}/gradsync\")")
endif()
