// Tests of the CPU transport's shared memory: when members use it, who else can reach it, and how
// waits in it end.
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <cstdint>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <string>
#include <thread>
#include <vector>

#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "tests/client/transport/harness/members.h"

namespace gradsync::internal {
namespace {

using testing::HasSubstr;
using testing::Not;

constexpr Transfer kLong = {.count = 1 << 22};
constexpr const char* kMapping = "/memfd:gradsync (deleted)";

std::string Contents(const std::string& path) {
  std::ifstream file(path);
  return {std::istreambuf_iterator<char>(file), {}};
}

TEST(RouteTest, FollowsWhereTheMembersAre) {
  RunConnected(kSharedMemory, 3,
               [](Member& member) { EXPECT_TRUE(member.transport->route().is_direct()); });
  for (const int size : {2, 3}) {
    RunConnected(kTwoHosts, size, [](Member& member) {
      const Route route = member.transport->route();
      EXPECT_EQ(route.shared_memory, member.size == 3);
      EXPECT_TRUE(route.gloo);
      EXPECT_EQ(route.obstacle, "");
    });
  }
}

TEST(RouteTest, AllUseGlooAndKnowWhyIfOneCannotShare) {
  RunMembers(kSharedMemory, 3, [](Member& member) {
    const auto obstacle = [&] {
      EXPECT_OK(member.Connect());
      EXPECT_OK(member.SumIndices());
      EXPECT_FALSE(member.transport->route().shared_memory);
      member.Barrier();
      return member.transport->route().obstacle;
    };
    member.options.shared_memory = member.index != 2;
    EXPECT_EQ(obstacle(), "on member 2, it is turned off");
    member.options.shared_memory = true;
    const rlimit small = {.rlim_cur = 1 << 19, .rlim_max = RLIM_INFINITY};
    ASSERT_EQ(setrlimit(RLIMIT_FSIZE, &small), 0);
    EXPECT_THAT(obstacle(), HasSubstr("on member 0, ulimit -f"));
  });
}

TEST(RouteTest, MemoryIsNotSharedWithAnotherUser) {
  if (geteuid() != 0) GTEST_SKIP() << "changing user needs root";
  for (const char* host : {"", "claimed to be the same"}) {
    RunMembers(kSharedMemory, 2, [&](Member& member) {
      constexpr uid_t kNobody = 65534;
      ASSERT_EQ(member.index == 1 ? setuid(kNobody) : 0, 0);
      member.options.host = host;
      ASSERT_OK(member.Connect());
      EXPECT_FALSE(member.transport->route().shared_memory);
      EXPECT_THAT(Contents("/proc/self/maps"), Not(HasSubstr(kMapping)));
      EXPECT_OK(member.SumIndices());
      Member::ExitAtOnce();  // The leak checker cannot inspect a process that has changed its user.
    });
  }
}

TEST(SharedMemoryTest, OnlyTheMembersMappingsKeepIt) {
  RunConnected(kSharedMemory, 2, [](Member& member) {
    EXPECT_THAT(Contents("/proc/self/maps"), HasSubstr(kMapping));
    for (const auto& file : std::filesystem::directory_iterator("/proc/self/fd")) {
      std::error_code error;
      EXPECT_NE(std::filesystem::read_symlink(file, error), kMapping);
    }
    const pid_t child = fork();
    if (child == 0) _exit(Contents("/proc/self/maps").find(kMapping) == std::string::npos ? 0 : 1);
    int status = -1;
    ASSERT_EQ(waitpid(child, &status, 0), child);
    EXPECT_EQ(status, 0);
    member.transport.reset();
    EXPECT_THAT(Contents("/proc/self/maps"), Not(HasSubstr(kMapping)));
  });
}

TEST(SharedMemoryTest, AWaiterSleepsUntilAnAbortWakesIt) {
  RunConnected(kSharedMemory, 2, [](Member& member) {
    if (member.index == 1) return member.AwaitEnd(0);
    const std::jthread aborter([&] {
      const std::string state = "/proc/self/task/" + std::to_string(getpid()) + "/status";
      WaitUntil([&] { return Contents(state).find("S (sleeping)") != std::string::npos; });
      member.transport->Abort(absl::AbortedError("stop"));
    });
    EXPECT_EQ(member.Run(kLong, {}), absl::AbortedError("stop"));
  });
}

TEST(SharedMemoryTest, TheCallersWaitPollsAndTimesOut) {
  RunMembers(kSharedMemory, 2, [](Member& member) {
    std::atomic<int> polls = 0;
    member.options.timeout = std::chrono::milliseconds(300);
    member.options.poll = [&] { return ++polls, absl::OkStatus(); };
    ASSERT_OK(member.Connect());
    if (member.index == 1) member.Freeze();
    polls = 0;
    EXPECT_EQ(member.Run(kLong, {}), absl::DeadlineExceededError("waited 300 ms for member 1"));
    EXPECT_GT(polls, 0);
  });
}

TEST(SharedMemoryTest, ADeathIsNamedWhileWaitingForAnotherPeer) {
  RunConnected(kSharedMemory, 3, [](Member& member) {
    if (member.index == 2) member.Die();
    if (member.index == 1) return member.AwaitEnd(0);
    EXPECT_THAT(member.Run(kLong, {}).ToString(), HasSubstr("lost the connection to member 2"));
  });
}

TEST(SharedMemoryTest, AMemberThatExitsAfterItsLastTransferNeverFailsASlowerOne) {
  for (int round = 0; round < 12; ++round) {
    RunConnected(round % 2 == 0 ? kSharedMemory : kTwoHosts, 4, [&](Member& member) {
      EXPECT_OK(member.Run({.kind = static_cast<Transfer::Kind>(round % 3), .count = 1 << 22}, {}));
      if (round % 4 >= 2) member.transport.reset();
      Member::ExitAtOnce();
    });
  }
}

// Short and long transfers use chunks of different sizes. A fast member begins one kind while a
// slower member is still ending the other.
TEST(SharedMemoryTest, ShortAndLongTransfersFollowEachOther) {
  for (const int size : {2, 3}) {
    RunConnected(kSharedMemory, size, [](Member& member) {
      constexpr std::int64_t kLongestShort = (2 << 20) / sizeof(float);
      for (const std::int64_t count :
           {kLongestShort, kLongestShort + 1, std::int64_t{5}, kLongestShort * 2, kLongestShort}) {
        std::vector<float> values(count);
        std::vector<float> expected(count);
        for (std::int64_t i = 0; i < count; ++i) {
          values[i] = static_cast<float>(i * (member.index + 1));
          for (int m = 1; m <= member.size; ++m) expected[i] += static_cast<float>(i * m);
        }
        const std::vector<Segment> all = {{values.data(), 0, count}};
        ASSERT_OK(member.Run({.dtype = DType::kFloat32, .count = count}, {all, all}));
        EXPECT_TRUE(values == expected) << count << " elements";
      }
    });
  }
}

TEST(SharedMemoryTest, UnequalTransfersFail) {
  RunConnected(kSharedMemory, 2, [](Member& member) {
    EXPECT_EQ(member.Run({.count = 1000 << member.index}, {}).code(),
              absl::StatusCode::kUnavailable);
  });
}

TEST(HierarchyTest, ADeathOnAnotherHostFailsEveryMember) {
  for (const int victim : {1, 3}) {
    RunConnected(kTwoHosts, 4, [&](Member& member) {
      if (member.index == victim) member.Die();
      EXPECT_EQ(member.Run(kLong, {}).code(), absl::StatusCode::kUnavailable);
    });
  }
}

}  // namespace
}  // namespace gradsync::internal
