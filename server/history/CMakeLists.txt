# Stores jobs, findings and step times in an SQLite file.
gradsync_library(gradsync_history
  SOURCES database.cc directory.cc history.cc store.cc
  PUBLIC gradsync_core gradsync_os spdlog::spdlog
  PRIVATE SQLite::SQLite3)
