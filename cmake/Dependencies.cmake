# Finds the third-party libraries, from Debian or from conda-forge. If any are missing, it stops with
# one message that names them all, and the command that installs them.

set(missing)

# require(<variable> <name>) notes `name` as missing unless the variable is true.
macro(require variable name)
  if(NOT ${variable})
    list(APPEND missing "${name}")
  endif()
endmacro()

function(stop_if_any_is_missing)
  if(NOT missing)
    return()
  endif()
  # pip builds a git URL in a folder that it then deletes, so the commands name no file.
  file(STRINGS ${PROJECT_SOURCE_DIR}/requirements/debian.txt debian REGEX "^[^#]")
  file(STRINGS ${PROJECT_SOURCE_DIR}/environment.yml conda REGEX "^  - ")
  list(TRANSFORM conda REPLACE "^  - ([^>]*).*" "\\1")
  list(REMOVE_ITEM conda conda-forge nodefaults python pip)
  if(GRADSYNC_PYTHON)
    list(APPEND debian python3-dev)
  endif()
  list(JOIN missing ", " missing)
  list(JOIN debian " " debian)
  list(JOIN conda " " conda)
  # CMake does not wrap a line that begins with a space.
  message(FATAL_ERROR
    " Building gradsync needs what this machine lacks: ${missing}.\n"
    " On Debian or Ubuntu, run:\n   sudo apt-get install ${debian}\n"
    " Without root, run this in a conda environment, and activate that again:\n"
    "   conda install --channel conda-forge ${conda}")
endfunction()

include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  unset(CMAKE_CXX_COMPILER CACHE)  # Lets the next run look again.
  set(missing "a C++ compiler")
  stop_if_any_is_missing()
endif()
enable_language(C CXX)

find_package(Threads REQUIRED)
find_package(absl CONFIG QUIET)
require(absl_FOUND Abseil)
find_package(OpenSSL QUIET)
require(OpenSSL_FOUND OpenSSL)

# Only protobuf's own package knows that recent versions need Abseil. Debian does not ship it.
find_package(Protobuf CONFIG QUIET)
if(NOT Protobuf_FOUND)
  find_package(Protobuf MODULE QUIET)
  require(Protobuf_PROTOC_EXECUTABLE protoc)
endif()
require(Protobuf_FOUND "Protocol Buffers")
find_program(GRPC_CPP_PLUGIN grpc_cpp_plugin)
require(GRPC_CPP_PLUGIN "gRPC's plugin for protoc")

# gRPC is linked statically where it has archives, as on Debian, so that the C++ library's gRPC
# cannot clash with a trainer's own. Debian's other archives are not position-independent.
add_library(gradsync_grpc INTERFACE)
find_library(GRPCPP_LIBRARY NAMES libgrpc++.a grpc++ NAMES_PER_DIR)
if(GRPCPP_LIBRARY MATCHES "\\.a$")
  get_filename_component(folder ${GRPCPP_LIBRARY} DIRECTORY)
  set(archives grpc++ grpc gpr upb address_sorting)
  list(TRANSFORM archives REPLACE "(.+)" "${folder}/lib\\1.a")
  set(GRPC_REFLECTION ${folder}/libgrpc++_reflection.a)
  find_library(CARES_LIBRARY NAMES libcares.a libcares_static.a cares)
  require(CARES_LIBRARY c-ares)
  find_library(RE2_LIBRARY re2)
  require(RE2_LIBRARY RE2)
  find_package(ZLIB QUIET)
  require(ZLIB_FOUND zlib)
  target_link_libraries(gradsync_grpc INTERFACE
    "$<LINK_GROUP:RESCAN,${archives},${CARES_LIBRARY}>"
    absl::any_invocable absl::bind_front absl::cord absl::flat_hash_map absl::hash
    absl::random_random absl::status absl::statusor absl::str_format absl::strings
    absl::synchronization absl::time
    protobuf::libprotobuf ${RE2_LIBRARY} OpenSSL::SSL ZLIB::ZLIB Threads::Threads ${CMAKE_DL_LIBS})
else()
  if(GRPCPP_LIBRARY)
    find_package(gRPC CONFIG QUIET)
  endif()
  require(gRPC_FOUND gRPC)
  set(GRPC_REFLECTION gRPC::grpc++_reflection)
  target_link_libraries(gradsync_grpc INTERFACE gRPC::grpc++ absl::log_globals absl::synchronization)
endif()

if(GRADSYNC_SERVER)
  find_package(CLI11 CONFIG QUIET)
  require(CLI11_FOUND CLI11)
  find_package(spdlog CONFIG QUIET)
  require(spdlog_FOUND spdlog)
  find_package(SQLite3 QUIET)
  require(SQLite3_FOUND SQLite)
  find_package(PkgConfig QUIET)
  require(PkgConfig_FOUND pkg-config)
  if(PkgConfig_FOUND)
    pkg_check_modules(libevent QUIET IMPORTED_TARGET
      libevent_core libevent_extra libevent_openssl libevent_pthreads)
    require(libevent_FOUND libevent)
  endif()
  # prometheus-cpp's own CMake package would also require the libraries of its unused components.
  find_library(PROMETHEUS_CORE_LIBRARY prometheus-cpp-core)
  require(PROMETHEUS_CORE_LIBRARY prometheus-cpp)
endif()

if(GRADSYNC_CLIENT)
  find_package(hwy CONFIG QUIET)
  require(hwy_FOUND Highway)
  # Only a build with conda's gRPC goes without Gloo. conda-forge has none, and the system's does
  # not go with conda-forge's compiler.
  get_filename_component(folder "${GRPCPP_LIBRARY}" DIRECTORY)
  if(NOT IS_DIRECTORY "${folder}/../conda-meta")
    find_library(GLOO_LIBRARY gloo)
    require(GLOO_LIBRARY Gloo)
  endif()
endif()

if(GRADSYNC_PYTHON)
  find_package(Python 3.10 QUIET COMPONENTS Interpreter Development.Module)
  require(Python_FOUND "Python's headers")
  find_path(XXHASH_INCLUDE_DIR xxhash.h)
  require(XXHASH_INCLUDE_DIR xxHash)
endif()

stop_if_any_is_missing()
