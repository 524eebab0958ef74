// Runs a test's body in several forked processes.
#ifndef GRADSYNC_TESTS_CLIENT_TRANSPORT_MEMBERS_H_
#define GRADSYNC_TESTS_CLIENT_TRANSPORT_MEMBERS_H_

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

// A kind of transport, and for the CPU's, where its members are.
struct Setting {
  enum class Hosts : std::uint8_t {
    kOne,
    kOneOverGloo,
    kTwo,  // Member 1 is on the second, and so is member 3.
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

// One process of a group. Its GPU transports run on the CUDA and NCCL doubles.
class Member {
 public:
  struct Board;

  Member(Board& board, Setting setting, int index, int size);

  const int index;
  const int size;
  // Change these before connecting. `on_failure` counts in failures().
  TransportOptions options;
  // A stream of the application's; null on the CPU.
  Stream stream = nullptr;
  std::unique_ptr<Transport> transport;

  absl::Status Connect();

  absl::Status Start(Slot& slot, const Transfer& transfer, const std::vector<Segment>& sources,
                     double scale = 1);

  // Finishes, waits for the GPU if any, and returns a failure that came meanwhile.
  absl::Status Finish(Slot& slot, const std::vector<Segment>& destinations, double scale = 1) const;

  // Start() and Finish() as the transport's one call.
  absl::Status Run(const Transfer& transfer, const Ends& ends) const;

  // Sums `index + 1` over the members through a new slot, and checks the result.
  absl::Status SumIndices();

  void Barrier();
  // Waits until `other` has exited, or frozen.
  void AwaitEnd(int other) const;
  [[nodiscard]] int failures() const;
  void AwaitFailure() const;

  // SIGKILL and SIGSTOP. A frozen member is killed once the others have exited.
  [[noreturn]] void Die();
  [[noreturn]] void Freeze();
  // Exits at once, destroying nothing.
  [[noreturn]] static void Vanish();

 private:
  std::vector<std::string> Exchange(const std::string& value);

  Board& board_;
};

// Fails the test if an assertion fails in a member, or one crashes or hangs.
void RunMembers(Setting setting, int size, const std::function<void(Member&)>& body);

// RunMembers(), with `transport` connected.
void RunConnected(Setting setting, int size, const std::function<void(Member&)>& body);

// Polls. RunMembers() bounds the wait.
void WaitUntil(const std::function<bool()>& condition);

// A suite that runs on each kind of transport.
class EachKind : public testing::TestWithParam<Setting> {
 public:
  static auto Kinds() {
    using enum TransportOptions::Kind;
    return testing::Values(kSharedMemory, kGloo, kTwoHosts, Setting(kNccl), Setting(kStaged));
  }
  static std::string Name(const testing::TestParamInfo<ParamType>& info);
};

}  // namespace gradsync::internal

#endif  // GRADSYNC_TESTS_CLIENT_TRANSPORT_MEMBERS_H_
