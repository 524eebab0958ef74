// What every transport does when members leave, die, freeze, fork or misuse it.
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <csignal>
#include <cstdlib>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "client/transport/support/monitor.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "tests/client/transport/harness/members.h"

namespace gradsync::internal {
namespace {

using Kind = TransportOptions::Kind;
using absl::StatusCode;
using testing::HasSubstr;

// The timeout is 30 minutes unless a test sets it. So a test that ends at all shows that the
// failure was noticed without the timeout.
class FailureTest : public EachKind {};
INSTANTIATE_TEST_SUITE_P(, FailureTest, EachKind::Kinds(), EachKind::Name);

TEST_P(FailureTest, AKilledPeerFailsTheOthersOnceAndForGood) {
  RunConnected(GetParam(), 3, [](Member& member) {
    if (member.index == 2) member.Die();
    const absl::Status failure = Move(member, {.count = 1000});
    EXPECT_EQ(failure.code(), StatusCode::kUnavailable) << failure;
    member.transport->Abort(absl::AbortedError("too late"));
    EXPECT_EQ(member.SumIndices(), failure);
    member.transport.reset();
    EXPECT_EQ(member.failures(), 1);
  });
}

TEST_P(FailureTest, AFailureIsReportedWhileNobodyWaits) {
  RunConnected(GetParam(), 2, [](Member& member) {
    const std::unique_ptr<Slot> slot = member.transport->NewSlot();
    if (member.index == 0) {
      ASSERT_OK(member.Start(*slot, {.count = 1000}, {}));
    }
    member.Barrier();
    if (member.index == 1) member.Die();
    member.AwaitFailure();
    EXPECT_EQ(member.Finish(*slot, {}).code(), StatusCode::kUnavailable);
  });
}

TEST_P(FailureTest, AFrozenPeerRunsIntoTheTimeout) {
  RunMembers(GetParam(), 2, [](Member& member) {
    member.options.timeout = std::chrono::seconds(2);
    ASSERT_OK(member.Connect());
    member.Barrier();
    if (member.index == 1) member.Freeze();
    member.AwaitEnd(1);
    const Clock::time_point began = Clock::now();
    EXPECT_EQ(Move(member, {.count = 1000}).code(), StatusCode::kDeadlineExceeded);
    EXPECT_GE(Clock::now() - began, member.options.timeout);
    member.transport.reset();
    EXPECT_EQ(member.failures(), 1);
  });
}

TEST_P(FailureTest, AbortWakesAWaiterAndFailsPeersWithoutBeingReported) {
  RunMembers(GetParam(), 2, [](Member& member) {
    std::atomic<bool> waiting = false;
    member.options.poll = [&] {
      waiting = true;
      return absl::OkStatus();
    };
    ASSERT_OK(member.Connect());
    member.Barrier();
    if (member.index == 0) {
      waiting = false;
      const std::jthread aborter([&] {
        WaitUntil([&] { return waiting.load(); });
        member.transport->Abort(absl::AbortedError("stop"));
      });
      EXPECT_EQ(Move(member, kGather), absl::AbortedError("stop"));
    }
    member.Barrier();
    // Member 0 is still alive, so only its abort can make this fail.
    if (member.index == 1) {
      EXPECT_EQ(Move(member, {.count = 8}).code(), StatusCode::kUnavailable);
    }
    member.Barrier();
    member.transport.reset();
    EXPECT_EQ(member.failures(), member.index);
  });
}

TEST_P(FailureTest, AnErrorFromPollAborts) {
  RunMembers(GetParam(), 2, [](Member& member) {
    absl::Status polled;
    member.options.poll = [&] { return polled; };
    ASSERT_OK(member.Connect());
    member.Barrier();
    if (member.index == 1) member.Freeze();
    polled = absl::CancelledError("interrupted");
    EXPECT_EQ(Move(member, kGather), polled);
    EXPECT_EQ(member.SumIndices(), polled);
    member.transport.reset();
    EXPECT_EQ(member.failures(), 0);
  });
}

TEST_P(FailureTest, PollEndsConnectingToAPeerThatFrozeAfterTheLastExchange) {
  for (int frozen = 0; frozen < 2; ++frozen) {
    RunMembers(GetParam(), 2, [&](Member& member) {
      int exchanges = 0;
      int last = 0;
      member.options.exchange = [&, exchange = member.options.exchange](const std::string& value) {
        auto values = exchange(value);
        if (++exchanges == last && member.index == frozen) member.Freeze();
        return values;
      };
      member.options.poll = [&] {
        return exchanges == last && last > 0 ? absl::AbortedError("gone") : absl::OkStatus();
      };
      ASSERT_OK(member.Connect());
      const bool needs_no_more = member.transport->route().is_direct();
      member.Barrier();
      member.transport.reset();
      last = 2 * exchanges;
      EXPECT_EQ(member.Connect(), needs_no_more ? absl::OkStatus() : absl::AbortedError("gone"));
    });
  }
}

TEST_P(FailureTest, AFailedExchangeIsReturned) {
  RunMembers(GetParam(), 2, [](Member& member) {
    member.options.exchange = [](const std::string&) {
      return absl::AbortedError("no coordinator");
    };
    EXPECT_EQ(member.Connect(), absl::AbortedError("no coordinator"));
    EXPECT_EQ(member.failures(), 0);
  });
}

TEST_P(FailureTest, DestructionDoesNotWaitForAnIdlePeerNorDisturbIt) {
  RunConnected(GetParam(), 2, [](Member& member) {
    ASSERT_OK(member.SumIndices());
    if (member.index == 0) {
      EXPECT_OK(member.Start(*member.transport->NewSlot(), {.count = 1000}, {}));
      member.transport.reset();
    } else {
      member.AwaitEnd(0);
      EXPECT_OK(member.Start(*member.transport->NewSlot(), {.count = 0}, {}));
      member.transport.reset();
    }
    EXPECT_EQ(member.failures(), 0);
  });
}

TEST_P(FailureTest, AForkedChildCanNeitherUseNorHarmTheTransport) {
  RunConnected(GetParam(), 2, [](Member& member) {
    std::unique_ptr<Slot> slot = member.transport->NewSlot();
    ASSERT_OK(member.Start(*slot, {.count = 8}, {}));
    ASSERT_OK(member.Finish(*slot, {}));
    const pid_t child = fork();
    if (child == 0) {
      const bool refused = absl::IsFailedPrecondition(member.Finish(*slot, {}));
      member.transport->Abort(absl::AbortedError("in the child"));
      slot.reset();
      member.transport.reset();
      _exit(refused ? 0 : 1);
    }
    int status = -1;
    ASSERT_EQ(waitpid(child, &status, 0), child);
    EXPECT_EQ(status, 0);
    EXPECT_OK(member.SumIndices());
  });
}

TEST_P(FailureTest, AForkedChildDoesNotHideItsParentsDeath) {
  std::array<int, 2> pipe_ends = {};
  ASSERT_EQ(pipe(pipe_ends.data()), 0);
  RunConnected(GetParam(), 2, [&](Member& member) {
    if (member.index == 0) {
      EXPECT_EQ(Move(member, {.count = 8}).code(), StatusCode::kUnavailable);
      return;
    }
    if (fork() != 0) member.Die();
    close(pipe_ends[1]);
    char byte = 0;
    _exit(static_cast<int>(read(pipe_ends[0], &byte, 1)));  // Lives until the test ends.
  });
  for (const int end : pipe_ends) close(end);
}

TEST(MisuseTest, IsRefusedAndFinal) {
  RunMembers(Kind::kCpu, 1, [](Member& member) {
    const auto refusal = [&](const Transfer& transfer, const std::vector<Segment>& sources = {},
                             double scale = 1) {
      EXPECT_OK(member.Connect());
      const absl::Status status =
          member.Start(*member.transport->NewSlot(), transfer, sources, scale);
      EXPECT_EQ(member.SumIndices(), status);
      return std::string(status.message());
    };
    std::array<char, 8> bytes = {};
    EXPECT_THAT(refusal({.dtype = DType::kBool}), HasSubstr("bool cannot be reduced"));
    EXPECT_THAT(refusal({.dtype = DType::kComplex64, .reduction = Reduction::kMax}),
                HasSubstr("no minimum"));
    EXPECT_THAT(refusal({.count = -1}), HasSubstr("-1 elements"));
    EXPECT_THAT(refusal({.count = std::int64_t{1} << 62}), HasSubstr("cannot have"));
    EXPECT_THAT(refusal({.kind = Transfer::Kind::kBroadcast, .root = 1}), HasSubstr("root 1"));
    EXPECT_THAT(refusal({.count = 8}, {}, 0.5), HasSubstr("cannot be scaled"));
    EXPECT_THAT(refusal({.count = 8}, {{nullptr, 4, 5}}), HasSubstr("outside"));
    EXPECT_THAT(refusal({.count = 8}, {{nullptr, 0, 4}, {nullptr, 3, 1}}), HasSubstr("outside"));
    EXPECT_THAT(refusal({.count = 8}, {{bytes.data(), 0, 8, {1, {4}, {2}}}}), HasSubstr("layout"));
    ASSERT_OK(member.Connect());
    EXPECT_THAT(member.Finish(*member.transport->NewSlot(), {}).ToString(),
                HasSubstr("never started"));
    member.options.member = 1;
    EXPECT_EQ(member.Connect().code(), StatusCode::kInvalidArgument);
  });
}

}  // namespace
}  // namespace gradsync::internal
