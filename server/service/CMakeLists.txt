# The core behind its lock. TSan's tests link this library, so it must not depend on gRPC.
gradsync_library(gradsync_dispatcher
  SOURCES dispatcher.cc outboxes.cc
  PUBLIC gradsync_core gradsync_os spdlog::spdlog)

# The rest of what the gRPC and HTTP servers share.
gradsync_library(gradsync_service
  SOURCES local_admin.cc pending_connections.cc tokens.cc
  PUBLIC gradsync_dispatcher gradsync_history)
