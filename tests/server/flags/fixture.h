// What the tests of both programs' options share.
#ifndef GRADSYNC_TESTS_SERVER_FLAGS_FIXTURE_H_
#define GRADSYNC_TESTS_SERVER_FLAGS_FIXTURE_H_

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <unistd.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "server/flags/flags.h"

namespace gradsync::server {

// Runs `kRead`, a program's option reader, with none of gradsync's variables set.
template <typename Options,
          absl::StatusOr<std::variant<Options, HelpText>> (*kRead)(std::span<const std::string>)>
class OptionsFixture : public testing::Test {
 protected:
  using Arguments = std::vector<std::string>;

  void SetUp() override { ClearEnvironment(); }
  void TearDown() override {
    ClearEnvironment();
    std::filesystem::remove(token_file_);
  }

  static Options Read(const Arguments& arguments) {
    return std::get<Options>(kRead(arguments).value());
  }
  static std::string Help(const Arguments& arguments) {
    return std::get<HelpText>(kRead(arguments).value()).text;
  }
  static std::string UsageError(const Arguments& arguments) {
    const absl::Status status = kRead(arguments).status();
    EXPECT_TRUE(absl::IsInvalidArgument(status)) << status;
    return std::string(status.message());
  }

  std::string FileWith(const std::string& token) const {
    std::ofstream(token_file_) << token << "\n";
    return token_file_;
  }

 private:
  static void ClearEnvironment() {
    for (const char* name : {"TOKEN", "TOKEN_FILE", "ADMIN_TOKEN", "ADMIN_TOKEN_FILE",
                             "COORDINATOR", "HISTORY", "TLS_CA", "TLS_CERT", "TLS_KEY"}) {
      unsetenv((std::string("GRADSYNC_") + name).c_str());
    }
  }

  const std::string token_file_ = testing::TempDir() + "token-" + std::to_string(getpid());
};

}  // namespace gradsync::server

#endif  // GRADSYNC_TESTS_SERVER_FLAGS_FIXTURE_H_
