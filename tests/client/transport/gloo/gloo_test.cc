// Tests of what is particular to Gloo: how its connections end, its threads, and its choice of
// network interface.
#include <unistd.h>

#include <chrono>
#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <memory>
#include <string>
#include <thread>

#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "tests/client/transport/harness/members.h"

namespace gradsync::internal {
namespace {

using absl::StatusCode;
using testing::HasSubstr;

TEST(GlooTest, AMemberThatExitsAfterItsLastTransferNeverFailsASlowerOne) {
  for (int round = 0; round < 24; ++round) {
    RunMembers(kGloo, 3 + (round % 2), [&](Member& member) {
      ASSERT_OK(member.Connect());
      std::unique_ptr<Slot> slot = member.transport->NewSlot();
      std::unique_ptr<Slot> unmatched = member.transport->NewSlot();
      const auto kind = static_cast<Transfer::Kind>(round % 3);
      ASSERT_OK(member.Start(*slot, {.kind = kind, .count = round < 12 ? 5 : 3 << 20}, {}));
      ASSERT_OK(member.Finish(*slot, {}));
      EXPECT_EQ(member.failures(), 0);
      if (member.index == 0) member.Start(*unmatched, {.count = 1 << 20}, {}).IgnoreError();
      if (round % 4 >= 2) {
        slot.reset();
        unmatched.reset();
        member.transport.reset();
      }
      Member::ExitAtOnce();
    });
  }
}

// The kill comes at varying points, often in the middle of a message, where Gloo wakes nobody. The
// survivor also writes to the dead peer, which must not raise SIGPIPE.
TEST(GlooTest, ADeathInMidTransferIsNoticedAndNamed) {
  for (int round = 0; round < 12; ++round) {
    RunConnected(kGloo, 2, [&](Member& member) {
      const Transfer large = {.kind = Transfer::Kind::kAllGather, .count = 32 << 20};
      if (member.index == 1) {
        std::thread([&] {
          std::this_thread::sleep_for(std::chrono::milliseconds(10 + (3 * round)));
          member.Die();
        }).detach();
      }
      const std::unique_ptr<Slot> slot = member.transport->NewSlot();
      absl::Status status;
      while (status.ok()) status = member.Start(*slot, large, {});
      EXPECT_THAT(status.ToString(), HasSubstr("lost the connection to member 1"));
      struct sigaction action = {};
      sigaction(SIGPIPE, nullptr, &action);
      EXPECT_EQ(action.sa_handler, SIG_DFL);
    });
  }
}

TEST(GlooTest, ADeathIsNoticedWhileWaitingForAnotherPeer) {
  RunConnected(kGloo, 3, [](Member& member) {
    const std::unique_ptr<Slot> slot = member.transport->NewSlot();
    if (member.index == 0) {
      ASSERT_OK(member.Start(*slot, kGather, {}));
    }
    member.Barrier();
    if (member.index == 2) member.Die();
    if (member.index == 1) return member.AwaitEnd(0);
    EXPECT_THAT(member.Finish(*slot, {}).ToString(), HasSubstr("member 2"));
  });
}

TEST(GlooTest, UnequalCountsFailInsteadOfEndingTheProcess) {
  RunMembers(kGloo, 2, [](Member& member) {
    member.options.timeout = std::chrono::seconds(2);
    ASSERT_OK(member.Connect());
    EXPECT_THAT(Move(member, {.count = 1000 << member.index}).code(),
                testing::AnyOf(StatusCode::kDeadlineExceeded, StatusCode::kUnavailable));
  });
}

TEST(GlooTest, ItsThreadsBlockSignalsAndTheCallersDoesNot) {
  RunConnected(kGloo, 2, [](Member& member) {
    constexpr std::uint64_t kAsynchronous =
        1 << (SIGINT - 1) | 1 << (SIGTERM - 1) | 1 << (SIGPIPE - 1);
    int threads = 0;
    for (const auto& task : std::filesystem::directory_iterator("/proc/self/task")) {
      std::ifstream status(task.path() / "status");
      std::string word;
      while (status >> word && word != "SigBlk:") continue;
      std::uint64_t blocked = 0;
      status >> std::hex >> blocked;
      const bool is_caller = task.path().filename() == std::to_string(getpid());
      EXPECT_EQ(blocked & kAsynchronous, is_caller ? 0 : kAsynchronous);
      ++threads;
    }
    EXPECT_GE(threads, 3);  // Ours, and Gloo's.
    member.Barrier();
  });
}

TEST(GlooTest, TheInterfaceIsTheFirstNamedAndMustExist) {
  RunMembers(kGloo, 2, [](Member& member) {
    setenv("GLOO_SOCKET_IFNAME", "absent0", 1);
    const absl::Status status = member.Connect();
    EXPECT_EQ(status.code(), StatusCode::kFailedPrecondition);
    EXPECT_THAT(status.ToString(), HasSubstr("GLOO_SOCKET_IFNAME=absent0"));
    setenv("GLOO_SOCKET_IFNAME", "lo,absent0", 1);
    ASSERT_OK(member.Connect());
    EXPECT_OK(member.SumIndices());
  });
}

}  // namespace
}  // namespace gradsync::internal
