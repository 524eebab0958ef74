# Process-level helpers that every other part of the client may use.
gradsync_library(gradsync_client_base
  SOURCES fork_guard.cc
  PRIVATE absl::strings Threads::Threads)
