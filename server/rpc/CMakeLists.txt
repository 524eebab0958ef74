# The gRPC server, for ranks, launchers and operators.
gradsync_library(gradsync_rpc
  SOURCES authenticator.cc rpc_server.cc worker_service.cc
  PUBLIC gradsync_service
  PRIVATE ${GRPC_REFLECTION} gradsync_grpc_stubs)
