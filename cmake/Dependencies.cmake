# Third-party libraries that both the client and the server use.

find_package(Threads REQUIRED)
find_package(absl CONFIG REQUIRED)
find_package(Protobuf REQUIRED)
find_package(OpenSSL REQUIRED)
find_package(ZLIB REQUIRED)
find_program(GRPC_CPP_PLUGIN grpc_cpp_plugin REQUIRED)
find_library(RE2_LIBRARY re2 REQUIRED)

# gRPC is linked statically: as a shared library it crashes beside Python's grpcio, because unique
# symbols bind across the two versions. Debian's other archives are not position-independent.
set(grpc_archives)
foreach(name grpc++ grpc gpr upb address_sorting)
  find_library(${name}_ARCHIVE lib${name}.a REQUIRED)
  list(APPEND grpc_archives ${${name}_ARCHIVE})
endforeach()
find_library(cares_ARCHIVE NAMES libcares.a libcares_static.a cares REQUIRED)

add_library(gradsync_grpc INTERFACE)
target_link_libraries(gradsync_grpc INTERFACE
  "$<LINK_GROUP:RESCAN,${grpc_archives},${cares_ARCHIVE}>"
  absl::any_invocable absl::bind_front absl::cord absl::flat_hash_map absl::hash
  absl::random_random absl::status absl::statusor absl::str_format absl::strings
  absl::synchronization absl::time
  protobuf::libprotobuf ${RE2_LIBRARY} OpenSSL::SSL ZLIB::ZLIB Threads::Threads ${CMAKE_DL_LIBS})
