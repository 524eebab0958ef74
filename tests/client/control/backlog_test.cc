#include "client/control/backlog.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <chrono>
#include <string>
#include <vector>

namespace gradsync::internal {
namespace {

using ::testing::ElementsAre;
using Request = v1::AttachRequest;

Request OperationMessage() {
  Request message;
  message.mutable_operation()->mutable_exchange()->set_value(std::string(1000, 'x'));
  return message;
}

Request FingerprintIn(std::uint32_t handle) {
  Request message;
  message.mutable_fingerprint()->set_group(handle);
  return message;
}

Request HelloWithGroup(std::uint32_t handle) {
  Request hello;
  hello.mutable_hello()->mutable_resume()->add_groups()->mutable_open()->set_handle(handle);
  return hello;
}

TEST(BacklogTest, BatchHasEachMessagesAgeAndTheLatestMarks) {
  Backlog backlog;
  const Backlog::Time start;
  backlog.Connect({}, start);
  backlog.Add(OperationMessage(), start);
  backlog.Mark(1, 7);
  backlog.Mark(1, 8);
  const std::vector<Request> taken = backlog.Take(start + std::chrono::milliseconds(5));
  ASSERT_EQ(taken.size(), 2);
  EXPECT_EQ(taken[1].batch().messages(0).age_us(), 5000);
  EXPECT_EQ(taken[1].batch().marks(0).decided(), 8);
  EXPECT_FALSE(backlog.has_unsent());
}

TEST(BacklogTest, StreamThatIsNotReadIsGivenUpAndMemoryStaysBounded) {
  Backlog backlog;
  backlog.Connect({}, {});
  for (int count = 0; count < 40'000; ++count) {
    backlog.Add(OperationMessage(), {});
    backlog.Add(FingerprintIn(1), {});
    ASSERT_LT(backlog.bytes(), Backlog::kMaxBytes + 2000);
  }
  EXPECT_FALSE(backlog.is_connected());
  backlog.Connect(HelloWithGroup(1), {});
  backlog.Add(OperationMessage(), {});
  EXPECT_TRUE(backlog.is_connected());
}

TEST(BacklogTest, NewStreamGetsNoOldOperationAndNothingOfAClosedGroup) {
  Backlog backlog;
  backlog.Connect({}, {});
  Request claim;
  claim.mutable_device_claim()->set_group(2);
  Request close;
  close.mutable_close_group()->set_group(2);
  Request failure;
  failure.mutable_transport_failure();
  for (const Request& message : {claim, failure}) backlog.Add(message, {});
  backlog.Take({});
  for (const Request& message : {OperationMessage(), FingerprintIn(1), FingerprintIn(2), close}) {
    backlog.Add(message, {});
  }
  backlog.Disconnect();
  backlog.Connect(HelloWithGroup(1), {});
  std::vector<Request::KindCase> kinds;
  const std::vector<Request> taken = backlog.Take({});
  for (const Request& message : taken.at(1).batch().messages())
    kinds.push_back(message.kind_case());
  EXPECT_THAT(kinds, ElementsAre(Request::kFingerprint, Request::kTransportFailure));
}

}  // namespace
}  // namespace gradsync::internal
