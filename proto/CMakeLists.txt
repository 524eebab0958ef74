# Generates C++ from the protocol. Messages and services are separate libraries, so that only the
# few files that need gRPC pay for its headers.

file(GLOB protos CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} gradsync/v1/*.proto)
list(TRANSFORM protos REPLACE "\\.proto$" "" OUTPUT_VARIABLE stems)
list(TRANSFORM stems PREPEND ${CMAKE_CURRENT_BINARY_DIR}/)
foreach(suffix pb.cc pb.h grpc.pb.cc grpc.pb.h)
  list(TRANSFORM stems APPEND .${suffix} OUTPUT_VARIABLE files_${suffix})
endforeach()

add_custom_command(
  OUTPUT ${files_pb.cc} ${files_pb.h} ${files_grpc.pb.cc} ${files_grpc.pb.h}
  COMMAND protobuf::protoc -I . --cpp_out ${CMAKE_CURRENT_BINARY_DIR}
          --grpc_out ${CMAKE_CURRENT_BINARY_DIR} --plugin=protoc-gen-grpc=${GRPC_CPP_PLUGIN}
          ${protos}
  WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}
  DEPENDS ${protos})

set(CMAKE_UNITY_BUILD OFF)  # Generated files repeat each other's names.

add_library(gradsync_proto STATIC ${files_pb.cc})
target_include_directories(gradsync_proto SYSTEM PUBLIC ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(gradsync_proto PUBLIC protobuf::libprotobuf)

list(FILTER files_grpc.pb.cc INCLUDE REGEX "/(worker|admin)\\.grpc")
add_library(gradsync_grpc_stubs STATIC ${files_grpc.pb.cc})
target_link_libraries(gradsync_grpc_stubs PUBLIC gradsync_proto gradsync_grpc)
