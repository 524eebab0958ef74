// Checks how gradsyncctl reads its command, its flags and its environment.

#include "server/ctl/options.h"

#include <cstdlib>
#include <string>

#include "tests/server/flags/fixture.h"

namespace gradsync::server {
namespace {

using CtlOptionsTest = OptionsFixture<CtlOptions, ReadCtlOptions>;

TEST_F(CtlOptionsTest, FlagsMayComeBeforeTheCommand) {
  const CtlOptions options = Read({"--json", "--last", "5", "jobs", "bert"});
  EXPECT_EQ(options.command, "jobs");
  EXPECT_EQ(options.job, "bert");
  EXPECT_TRUE(options.json);
  EXPECT_EQ(options.last, 5);
}

TEST_F(CtlOptionsTest, AJobIsGivenOnceAndMayBeNamedLikeACommand) {
  EXPECT_EQ(Read({"abort", "status"}).job, "status");
  EXPECT_EQ(Read({"abort", "--job=-x"}).job, "-x");
  EXPECT_EQ(UsageError({"status", "a", "--job", "b"}), R"(unexpected argument "b")");
  EXPECT_EQ(UsageError({"health", "a"}), R"(unexpected argument "a")");
  EXPECT_THAT(UsageError({"abort"}), testing::HasSubstr("needs a job"));
  EXPECT_THAT(UsageError({"status", ""}), testing::HasSubstr("needs a job"));
  EXPECT_THAT(UsageError({"status", "\xFF"}), testing::HasSubstr("UTF-8"));
}

TEST_F(CtlOptionsTest, ACommandsOwnFlagIsRefusedElsewhere) {
  EXPECT_EQ(Read({"watch", "--interval", "9"}).interval_seconds, 9);
  EXPECT_EQ(Read({"trace", "--output", "-"}).output, "-");
  EXPECT_EQ(Read({"abort", "a", "--reason", "too slow"}).reason, "too slow");
  EXPECT_EQ(UsageError({"status", "--last", "20"}), "--last is only for jobs");
}

TEST_F(CtlOptionsTest, FlagsOverrideVariables) {
  setenv("GRADSYNC_COORDINATOR", "127.0.0.1:1", 1);
  setenv("GRADSYNC_ADMIN_TOKEN", "from-variable", 1);
  setenv("GRADSYNC_TLS_CA", "ca", 1);
  setenv("GRADSYNC_TLS_KEY", "key", 1);
  EXPECT_EQ(Read({"jobs"}).coordinator, "127.0.0.1:1");
  EXPECT_EQ(Read({"jobs"}).admin_token, "from-variable");
  const CtlOptions options = Read({"jobs", "--coordinator=127.0.0.1:2", "--tls-ca=other",
                                   "--admin-token-file", FileWith("from-file")});
  EXPECT_EQ(options.coordinator, "127.0.0.1:2");
  EXPECT_EQ(options.admin_token, "from-file");
  EXPECT_EQ(options.tls.authority, "other");
  EXPECT_EQ(options.tls.key, "key");
}

TEST_F(CtlOptionsTest, ADataDirectoryReplacesTheCoordinator) {
  setenv("GRADSYNC_COORDINATOR", "127.0.0.1:1", 1);
  EXPECT_EQ(Read({"jobs", "--data-dir=d"}).coordinator, "");
  EXPECT_THAT(UsageError({"jobs", "--data-dir=d", "--coordinator=127.0.0.1:1"}),
              testing::HasSubstr("neither"));
}

TEST_F(CtlOptionsTest, HealthReadsNoToken) {
  setenv("GRADSYNC_ADMIN_TOKEN_FILE", "/missing", 1);
  EXPECT_EQ(Read({"health"}).admin_token, "");
  EXPECT_THAT(UsageError({"jobs"}), testing::HasSubstr("GRADSYNC_ADMIN_TOKEN_FILE"));
}

TEST_F(CtlOptionsTest, ACommandsHelpHasOnlyItsOwnFlags) {
  const std::string help = Help({"abort", "--help"});
  EXPECT_THAT(help, testing::StartsWith("Usage: gradsyncctl abort JOB "));
  EXPECT_THAT(help, testing::HasSubstr("--reason"));
  EXPECT_THAT(help, testing::ContainsRegex("--json +A gradsync.v1.AbortJobResponse"));
  EXPECT_THAT(help, testing::Not(testing::HasSubstr("--last")));
}

}  // namespace
}  // namespace gradsync::server
