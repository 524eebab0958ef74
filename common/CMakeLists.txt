# The part that needs no protocol messages. The transports may use only this library, and the
# headers mutex.h and status_macros.h.
gradsync_library(gradsync_base
  SOURCES dtype.cc
  PUBLIC absl::status absl::statusor absl::str_format absl::strings)
target_include_directories(gradsync_base PUBLIC include)

gradsync_library(gradsync_common
  SOURCES finding_text.cc json.cc module_names.cc phases.cc policy.cc protocol.cc rank_text.cc
          resolve_address.cc secrets.cc text.cc tls.cc validation.cc
  PUBLIC gradsync_base gradsync_proto absl::time Threads::Threads
  PRIVATE OpenSSL::Crypto)
