# Addresses, sockets, processes, and the files through which local coordinators are found.
gradsync_library(gradsync_os
  SOURCES address.cc process.cc registry.cc sockets.cc
  PUBLIC gradsync_common)
