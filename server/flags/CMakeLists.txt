# Command-line parsing, for both programs.
gradsync_library(gradsync_flags SOURCES flags.cc PUBLIC gradsync_common PRIVATE CLI11::CLI11)
target_compile_definitions(gradsync_flags PRIVATE GRADSYNC_VERSION="${PROJECT_VERSION}")
