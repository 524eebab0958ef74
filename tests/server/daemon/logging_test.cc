// Checks what gradsyncd writes to standard error at each log level.

#include "server/daemon/logging.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <spdlog/spdlog.h>

#include <memory>
#include <string>

#include "common/protocol.h"
#include "server/service/dispatcher.h"

namespace gradsync::server {
namespace {

class DiscardingOutbox final : public Outbox {
  void Enqueue(EncodedResponse /*message*/) override {}
  void EnqueueClose(absl::Status /*status*/) override {}
  void Flush() override {}
};

v1::AttachRequest HelloOf(const std::string& job_name) {
  v1::AttachRequest request;
  v1::Hello& hello = *request.mutable_hello();
  hello.set_protocol_version(kProtocolVersion);
  hello.mutable_job()->set_name(job_name);
  hello.mutable_job()->set_world_size(1);
  hello.mutable_process()->set_host("node");
  return request;
}

// The log of a coordinator in which a job starts, followed by a warning and an error.
std::string LogAt(const std::string& level, const std::string& job_name = "bert") {
  testing::internal::CaptureStderr();
  StartLogging(ParseLogLevel(level).value());
  Dispatcher dispatcher;
  dispatcher.OnMessage(dispatcher.Open(std::make_shared<DiscardingOutbox>()), HelloOf(job_name));
  spdlog::warn("a warning");
  spdlog::error("an error");
  return testing::internal::GetCapturedStderr();
}

TEST(LoggingTest, EachLevelLeavesOutThoseBelowIt) {
  const auto entry = [](const std::string& text) {
    return "[0-9-]{10}T[0-9:]{8}\\.[0-9]{3}Z " + text + "\n";
  };
  const std::string error = entry("an error");
  const std::string warning = entry("a warning") + error;
  const std::string info = entry(R"(job "bert": started, with 1 rank)") + warning;
  EXPECT_THAT(LogAt("debug"), testing::MatchesRegex(entry("stream 1 opened") + info));
  EXPECT_THAT(LogAt("info"), testing::MatchesRegex(info));
  EXPECT_THAT(LogAt("warning"), testing::MatchesRegex(warning));
  EXPECT_THAT(LogAt("error"), testing::MatchesRegex(error));
  EXPECT_EQ(LogAt("off"), "");
}

TEST(LoggingTest, AFindingThatStopsAJobIsAnError) {
  testing::internal::CaptureStderr();
  StartLogging(spdlog::level::err);
  Dispatcher dispatcher;
  const StreamId stream = dispatcher.Open(std::make_shared<DiscardingOutbox>());
  dispatcher.OnMessage(stream, HelloOf("bert"));
  dispatcher.OnMessage(stream, HelloOf("bert"));  // A second hello breaks the protocol.
  const std::string log = testing::internal::GetCapturedStderr();
  EXPECT_THAT(log, testing::HasSubstr("error (protocol-error)"));
  EXPECT_THAT(log, testing::Not(testing::HasSubstr("started")));
}

TEST(LoggingTest, AJobsNameIsNeverAFormatString) {
  EXPECT_THAT(LogAt("info", "{} {0:x %v %s"), testing::HasSubstr(R"("{} {0:x %v %s": started)"));
}

TEST(LoggingTest, TheOwnerIsToldEvenWhenTheLogIsOff) {
  testing::internal::CaptureStderr();
  StartLogging(spdlog::level::off);
  NewOwnerLogger()->info("the disk has room again");
  EXPECT_EQ(testing::internal::GetCapturedStderr(), "gradsync: the disk has room again\n");
}

}  // namespace
}  // namespace gradsync::server
