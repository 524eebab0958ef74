# Command-line parsing, for both programs.
gradsync_library(gradsync_flags SOURCES flags.cc PUBLIC gradsync_common)
