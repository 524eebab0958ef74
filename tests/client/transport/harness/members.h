// The harness of the transport tests. It runs a test's body in several forked processes, which are
// the members of one group.
#ifndef GRADSYNC_TESTS_CLIENT_TRANSPORT_HARNESS_MEMBERS_H_
#define GRADSYNC_TESTS_CLIENT_TRANSPORT_HARNESS_MEMBERS_H_

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "client/transport/transport.h"
#include "gtest/gtest.h"

#define ASSERT_OK(expression) ASSERT_EQ((expression), absl::OkStatus())
#define EXPECT_OK(expression) EXPECT_EQ((expression), absl::OkStatus())

namespace gradsync::internal {

// The kind of transport that a test uses and, for kCpu, how its members are spread over hosts.
struct Setting {
  enum class Hosts : std::uint8_t {
    kOne,
    kOneOverGloo,
    kTwo,  // Even members are on one host, and odd members on another.
  };

  // NOLINTNEXTLINE(google-explicit-constructor)
  constexpr Setting(TransportOptions::Kind kind, Hosts hosts = Hosts::kOne)
      : kind(kind), hosts(hosts) {}

  TransportOptions::Kind kind;
  Hosts hosts;
};

inline constexpr Setting kSharedMemory{TransportOptions::Kind::kCpu};
inline constexpr Setting kGloo{TransportOptions::Kind::kCpu, Setting::Hosts::kOneOverGloo};
inline constexpr Setting kTwoHosts{TransportOptions::Kind::kCpu, Setting::Hosts::kTwo};

// One process of a test's group. A GPU transport runs on the CUDA and NCCL doubles.
class Member {
 public:
  // Memory that all the members share, for barriers and exchanges.
  struct SharedState;

  Member(SharedState& shared, Setting setting, int index, int size);

  const int index;
  const int size;
  // A test may change these before Connect(). The default `on_failure` counts in failures().
  TransportOptions options;
  // A CUDA stream such as PyTorch would own. Null on the CPU.
  Stream stream = nullptr;
  std::unique_ptr<Transport> transport;

  absl::Status Connect();

  absl::Status Start(Slot& slot, const Transfer& transfer, const std::vector<Segment>& sources,
                     double scale = 1);

  // Finishes the transfer, and waits for the GPU if there is one.
  absl::Status Finish(Slot& slot, const std::vector<Segment>& destinations, double scale = 1) const;

  // Calls Transport::Run() with a new slot, and waits for the GPU if there is one.
  absl::Status Run(const Transfer& transfer, const TransferTensors& tensors) const;

  // Sums `index + 1` over the members through a new slot, and checks the result.
  absl::Status SumIndices();

  void Barrier();
  // Waits until `other` has exited, or frozen.
  void AwaitEnd(int other) const;
  [[nodiscard]] int failures() const;
  void AwaitFailure() const;

  // Die() raises SIGKILL, and Freeze() SIGSTOP. A frozen member is killed once the others have
  // exited.
  [[noreturn]] void Die();
  [[noreturn]] void Freeze();
  // Exits at once, without running any destructor.
  [[noreturn]] static void ExitAtOnce();

 private:
  std::vector<std::string> Exchange(const std::string& value);

  SharedState& shared_;
};

// Finish() blocks on this transfer until all members have started it.
inline constexpr Transfer kGather = {.kind = Transfer::Kind::kAllGather, .count = 8};

// Starts and finishes `transfer` in a new slot, with no sources and no destinations.
absl::Status Move(Member& member, const Transfer& transfer);

// Runs `body` in `size` forked processes. Fails the test if an assertion fails in a member, or if a
// member crashes or hangs.
void RunMembers(Setting setting, int size, const std::function<void(Member&)>& body);

// Like RunMembers(), but each member's `transport` is connected before `body` runs.
void RunConnected(Setting setting, int size, const std::function<void(Member&)>& body);

// Polls until `condition` holds. It needs no limit, because RunMembers() ends a member that hangs.
void WaitUntil(const std::function<bool()>& condition);

// The base of a test suite that runs on each kind of transport.
class EachKind : public testing::TestWithParam<Setting> {
 public:
  static auto Kinds() {
    using enum TransportOptions::Kind;
    return testing::Values(kSharedMemory, kGloo, kTwoHosts, Setting(kNccl), Setting(kStaged));
  }
  static std::string Name(const testing::TestParamInfo<ParamType>& info);
};

}  // namespace gradsync::internal

#endif  // GRADSYNC_TESTS_CLIENT_TRANSPORT_HARNESS_MEMBERS_H_
