// Checks that no stream is sent a finding before the history has stored it.

#include "server/service/dispatcher.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "common/protocol.h"

namespace gradsync::server {
namespace {

using ::testing::ElementsAre;

// A test double that keeps the kind of each message.
struct RecordingOutbox final : Outbox {
  void Enqueue(EncodedResponse bytes) override {
    v1::AttachResponse message;
    EXPECT_TRUE(message.ParseFromString(bytes.own + (bytes.shared ? *bytes.shared : "")));
    if (message.has_welcome()) queued.emplace_back("welcome");
    if (message.has_notice()) queued.emplace_back("finding");
    if (message.has_pong()) queued.emplace_back("pong");
  }
  void EnqueueClose(absl::Status /*status*/) override { queued.emplace_back("end"); }
  void Flush() override { flushed = queued; }

  std::vector<std::string> queued;
  std::vector<std::string> flushed;
};

class DispatcherTest : public testing::Test {
 protected:
  struct Client {
    StreamId stream = 0;
    std::shared_ptr<RecordingOutbox> outbox;
  };

  Client Attach(const std::string& job, std::uint32_t rank) {
    v1::AttachRequest request;
    v1::Hello& hello = *request.mutable_hello();
    hello.set_protocol_version(kProtocolVersion);
    hello.mutable_job()->set_name(job);
    hello.mutable_job()->set_world_size(2);
    hello.mutable_process()->set_host("node");
    hello.mutable_process()->set_rank(rank);
    Client client{.outbox = std::make_shared<RecordingOutbox>()};
    client.stream = dispatcher_.Open(client.outbox);
    dispatcher_.OnMessage(client.stream, request);
    return client;
  }

  void Beat(const Client& client) {
    v1::AttachRequest request;
    request.mutable_heartbeat();
    dispatcher_.OnMessage(client.stream, request);
  }

  // Stops `job` with a finding, and calls `meanwhile` while that is being stored.
  void Abort(const std::string& job, std::function<void()> meanwhile) {
    while_storing_ = std::move(meanwhile);
    const auto find = [&](const Coordinator& core) { return core.Summaries(job).at(0).id(); };
    EXPECT_TRUE(dispatcher_.Abort(dispatcher_.Inspect(find), "").ok());
    EXPECT_FALSE(while_storing_) << "the dispatcher did not wait for the history";
  }

  std::function<void()> while_storing_;
  Dispatcher dispatcher_{{}, [this](const std::vector<HistoryRecord>& records) {
                           const bool has_finding = std::ranges::any_of(
                               records, [](const auto& each) { return each.finding.has_value(); });
                           return has_finding ? std::exchange(while_storing_, nullptr) : nullptr;
                         }};
};

TEST_F(DispatcherTest, AFindingAndWhatFollowsItWaitUntilItIsStored) {
  const Client early = Attach("bert", 0);
  const Client other = Attach("healthy", 0);
  Client late;
  Abort("bert", [&] {
    late = Attach("bert", 1);
    Beat(early);
    Beat(other);
    dispatcher_.ShutDown();
    EXPECT_THAT(early.outbox->queued, ElementsAre("welcome"));
    EXPECT_THAT(late.outbox->queued, ElementsAre("welcome"));
    EXPECT_THAT(other.outbox->flushed, ElementsAre("welcome", "pong", "end"));
  });
  EXPECT_THAT(early.outbox->flushed, ElementsAre("welcome", "finding", "pong", "end"));
  EXPECT_THAT(late.outbox->flushed, ElementsAre("welcome", "finding", "end"));
}

TEST_F(DispatcherTest, StoringALaterFindingReleasesTheEarlierOnesToo) {
  const Client first = Attach("first", 0);
  const Client second = Attach("second", 0);
  Abort("first", [&] {
    Abort("second", [&] { EXPECT_THAT(first.outbox->queued, ElementsAre("welcome")); });
    EXPECT_THAT(first.outbox->flushed, ElementsAre("welcome", "finding"));
  });
  EXPECT_THAT(first.outbox->flushed, ElementsAre("welcome", "finding"));
  EXPECT_THAT(second.outbox->flushed, ElementsAre("welcome", "finding"));
}

}  // namespace
}  // namespace gradsync::server
