// Checks how gradsyncd reads its flags and its environment.

#include "server/daemon/options.h"

#include <cstdlib>
#include <string>

#include "tests/server/flags/fixture.h"

namespace gradsync::server {
namespace {

using DaemonOptionsTest = OptionsFixture<DaemonOptions, ReadDaemonOptions>;

std::string HttpAddressOf(const DaemonOptions& options) {
  return options.http ? options.http->ToString() : "off";
}

TEST_F(DaemonOptionsTest, DefaultsToLoopbackAndAGeneratedAdminToken) {
  const DaemonOptions options = Read({});
  EXPECT_EQ(options.listen.ToString(), "127.0.0.1:29470");
  EXPECT_EQ(HttpAddressOf(options), "127.0.0.1:29471");
  EXPECT_EQ(options.tokens.worker, "");
  EXPECT_TRUE(options.generated_admin_token);
  EXPECT_EQ(options.tokens.admin.size(), 64);
  EXPECT_FALSE(options.data_dir);
}

TEST_F(DaemonOptionsTest, EachNumberReachesItsSetting) {
  const DaemonOptions options = Read({"--keep-days=1", "--keep-jobs=2", "--max-jobs=3",
                                      "--max-ranks=4", "--max-unregistered=5", "--owner-pid=6"});
  EXPECT_EQ(options.retention.days, 1);
  EXPECT_EQ(options.retention.jobs, 2);
  EXPECT_EQ(options.limits.jobs, 3);
  EXPECT_EQ(options.limits.ranks, 4);
  EXPECT_EQ(options.limits.unregistered, 5);
  EXPECT_EQ(options.owner_pid, 6);
}

TEST_F(DaemonOptionsTest, TheHttpAddressDependsOnTheOtherFlags) {
  EXPECT_EQ(HttpAddressOf(Read({"--listen", "127.0.0.2:5000"})), "127.0.0.2:0");
  EXPECT_EQ(HttpAddressOf(Read({"--http", "off"})), "off");
  EXPECT_EQ(HttpAddressOf(Read({"--owner-pid", "1"})), "off");
  EXPECT_EQ(HttpAddressOf(Read({"--owner-pid", "1", "--http", "[::1]:80"})), "[::1]:80");
}

TEST_F(DaemonOptionsTest, ALaunchKeepsItsHistoryUnderTheRoot) {
  setenv("GRADSYNC_HISTORY", "/history", 1);
  const DaemonOptions launch = Read({"--launch", "a"});
  EXPECT_EQ(launch.data_dir, "/history/launch-a");
  EXPECT_EQ(launch.retention.jobs, 100);
  EXPECT_EQ(Read({"--keep-jobs", "3", "--launch", "a"}).retention.jobs, 3);
  EXPECT_FALSE(Read({"--launch", "a", "--data-dir", "/data"}).is_launch);
}

TEST_F(DaemonOptionsTest, ATokenFileOverridesTheVariable) {
  setenv("GRADSYNC_TOKEN", "from-variable", 1);
  EXPECT_EQ(Read({}).tokens.worker, "from-variable");
  EXPECT_TRUE(Read({}).limits.needs_secret);
  EXPECT_EQ(Read({"--token-file", FileWith("from-file")}).tokens.worker, "from-file");
}

TEST_F(DaemonOptionsTest, TheLogLevelIsInfoExceptForAJobsOwnCoordinator) {
  EXPECT_EQ(Read({}).log_level, spdlog::level::info);
  EXPECT_EQ(Read({"--log-level", "warning"}).log_level, spdlog::level::warn);
  EXPECT_EQ(Read({"--owner-pid=1"}).log_level, spdlog::level::off);
  EXPECT_EQ(Read({"--owner-pid=1", "--log-level=debug"}).log_level, spdlog::level::debug);
  EXPECT_THAT(UsageError({"--log-level", "loud"}), testing::EndsWith(R"(or off, not "loud")"));
}

TEST_F(DaemonOptionsTest, UnsafeOrBadSettingsAreUsageErrors) {
  using testing::HasSubstr;
  EXPECT_THAT(UsageError({"--listen", "0.0.0.0:0"}), HasSubstr("needs a token"));
  EXPECT_EQ(Read({"--listen", "0.0.0.0:0", "--insecure"}).listen.host, "0.0.0.0");
  const std::string file = FileWith("same");
  EXPECT_THAT(UsageError({"--token-file", file, "--admin-token-file", file}),
              HasSubstr("the same"));
  EXPECT_THAT(UsageError({"--tls-client-ca", file}), HasSubstr("needs --tls-cert"));
  EXPECT_THAT(UsageError({"--listen", "unix:/x"}), HasSubstr("HOST:PORT"));
  EXPECT_EQ(UsageError({"start"}), R"(unexpected argument "start")");
}

TEST_F(DaemonOptionsTest, TheHelpGivesDefaultsAndReadsNoFile) {
  EXPECT_THAT(Help({"--max-jobs=3", "--token-file=/missing", "--help"}),
              testing::HasSubstr("Live jobs. Default 1024."));
  EXPECT_THAT(Help({"--version"}), testing::StartsWith("gradsyncd 0."));
}

}  // namespace
}  // namespace gradsync::server
