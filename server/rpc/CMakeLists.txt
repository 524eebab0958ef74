# The gRPC server, for ranks, launchers and operators.
find_library(GRPC_REFLECTION_ARCHIVE libgrpc++_reflection.a REQUIRED)
gradsync_library(gradsync_rpc
  SOURCES authenticator.cc rpc_server.cc worker_service.cc
  PUBLIC gradsync_service
  PRIVATE ${GRPC_REFLECTION_ARCHIVE} gradsync_grpc_stubs)
