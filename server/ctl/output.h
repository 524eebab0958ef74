// Writes gradsyncctl's results to standard output, and its errors to standard error.
#ifndef GRADSYNC_SERVER_CTL_OUTPUT_H_
#define GRADSYNC_SERVER_CTL_OUTPUT_H_

#include <iostream>
#include <string>

#include "absl/status/status.h"

namespace gradsync::server {

inline absl::Status Print(const std::string& text) {
  std::cout << text << std::flush;
  return std::cout ? absl::OkStatus() : absl::InternalError("cannot write to standard output");
}

inline void PrintError(absl::string_view problem) {
  std::cerr << "gradsyncctl: " << problem << "\n";
}

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_CTL_OUTPUT_H_
