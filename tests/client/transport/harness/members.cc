#include "tests/client/transport/harness/members.h"

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <thread>

#include "client/transport/backends/nccl_transport.h"
#include "client/transport/backends/staged_transport.h"
#include "client/transport/factory/connect_transport.h"
#include "common/status_macros.h"
#include "tests/client/transport/harness/cuda_double.h"
#include "tests/client/transport/harness/nccl_double.h"
#include "tests/client/transport/harness/shared_memory.h"

namespace gradsync::internal {

using Kind = TransportOptions::Kind;

struct Member::SharedState {
  struct Entry {
    std::array<char, 2048> value;
    std::size_t value_size;
    std::atomic<int> barriers;
    std::atomic<int> failures;
    std::atomic<bool> meant_to_die;
    std::atomic<bool> ended;
  };
  std::array<Entry, 4> entries;
};

namespace {

constexpr unsigned kSecondsBeforeHang = 60;

[[noreturn]] void RunMember(Member::SharedState& shared, Setting setting, int index, int size,
                            const std::function<void(Member&)>& body) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  alarm(kSecondsBeforeHang);
  setenv("GLOO_SOCKET_IFNAME", "lo", 1);
  {
    SCOPED_TRACE(testing::Message() << "member " << index << " of " << size);
    Member member(shared, setting, index, size);
    body(member);
  }
  std::exit(testing::Test::HasFailure() ? 1 : 0);
}

// Returns once each member has exited or frozen. Sets the entries of `pids` to zero for those that
// have exited.
void Supervise(Member::SharedState& shared, std::vector<pid_t>& pids) {
  for (std::size_t ended = 0; ended < pids.size();) {
    int status = 0;
    const auto pid = std::find(pids.begin(), pids.end(), waitpid(-1, &status, WUNTRACED));
    if (pid == pids.end()) continue;
    Member::SharedState::Entry& entry = shared.entries[pid - pids.begin()];
    entry.ended = true;
    ++ended;
    if (WIFSTOPPED(status)) continue;
    *pid = 0;
    const bool killed = WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL;
    if (status == 0 || (killed && entry.meant_to_die)) continue;
    ADD_FAILURE() << "member " << pid - pids.begin() << " ended with wait status " << status;
    return;
  }
}

}  // namespace

Member::Member(SharedState& shared, Setting setting, int index, int size)
    : index(index), size(size), shared_(shared) {
  options = {
      .kind = setting.kind,
      .device = index % CudaDouble::kDevices,
      .member = index,
      .size = size,
      .shared_memory = setting.hosts != Setting::Hosts::kOneOverGloo,
      .host = setting.hosts == Setting::Hosts::kTwo ? std::to_string(index % 2) : "",
      .exchange = [this](const std::string& value) { return Exchange(value); },
      .on_failure = [this](const absl::Status&) { ++shared_.entries[this->index].failures; }};
  if (setting.kind != Kind::kCpu) stream = CudaDouble::Get().NewApplicationStream(options.device);
}

absl::Status Member::Connect() {
  const auto connect = [this] {
    if (options.kind == Kind::kStaged) return ConnectStagedTransport(options, CudaDouble::Get());
    if (options.kind == Kind::kNccl) {
      return ConnectNcclTransport(options, CudaDouble::Get(), NcclDouble::Api());
    }
    return ConnectTransport(options);
  };
  GRADSYNC_ASSIGN_OR_RETURN(transport, connect());
  return absl::OkStatus();
}

absl::Status Member::Start(Slot& slot, const Transfer& transfer,
                           const std::vector<Segment>& sources, double scale) {
  return transport->Start(slot, transfer, sources, scale, {&stream, 1});
}

absl::Status Member::Finish(Slot& slot, const std::vector<Segment>& destinations,
                            double scale) const {
  GRADSYNC_RETURN_IF_ERROR(transport->Finish(slot, destinations, scale, stream));
  if (options.kind == Kind::kCpu) return absl::OkStatus();
  CudaDouble::Get().Synchronize(stream);
  return absl::OkStatus();
}

absl::Status Member::Run(const Transfer& transfer, const TransferTensors& tensors) const {
  GRADSYNC_RETURN_IF_ERROR(transport->Run(*transport->NewSlot(), transfer, tensors, stream));
  if (options.kind != Kind::kCpu) CudaDouble::Get().Synchronize(stream);
  return absl::OkStatus();
}

absl::Status Member::SumIndices() {
  std::vector<std::int32_t> values(1000, index + 1);
  const Segment all = {.data = values.data(), .count = std::ssize(values)};
  const std::unique_ptr<Slot> slot = transport->NewSlot();
  GRADSYNC_RETURN_IF_ERROR(Start(*slot, {.dtype = DType::kInt32, .count = all.count}, {all}));
  GRADSYNC_RETURN_IF_ERROR(Finish(*slot, {all}));
  EXPECT_EQ(std::count(values.begin(), values.end(), size * (size + 1) / 2), all.count);
  return absl::OkStatus();
}

void Member::Barrier() {
  const int round = ++shared_.entries[index].barriers;
  for (int other = 0; other < size; ++other) {
    WaitUntil([&] { return shared_.entries[other].barriers >= round; });
  }
}

void Member::AwaitEnd(int other) const {
  WaitUntil([&] { return shared_.entries[other].ended.load(); });
}

int Member::failures() const { return shared_.entries[index].failures; }

void Member::AwaitFailure() const {
  WaitUntil([&] { return failures() > 0; });
}

void Member::Die() {
  shared_.entries[index].meant_to_die = !testing::Test::HasFailure();
  while (true) raise(SIGKILL);
}

void Member::Freeze() {
  while (!testing::Test::HasFailure()) raise(SIGSTOP);
  ExitAtOnce();
}

void Member::ExitAtOnce() {
  std::fflush(nullptr);
  _exit(testing::Test::HasFailure() ? 1 : 0);
}

std::vector<std::string> Member::Exchange(const std::string& value) {
  SharedState::Entry& own = shared_.entries[index];
  own.value_size = value.copy(own.value.data(), own.value.size());
  Barrier();
  std::vector<std::string> values(size);
  for (int i = 0; i < size; ++i) {
    values[i].assign(shared_.entries[i].value.data(), shared_.entries[i].value_size);
  }
  Barrier();
  return values;
}

absl::Status Move(Member& member, const Transfer& transfer) {
  const std::unique_ptr<Slot> slot = member.transport->NewSlot();
  GRADSYNC_RETURN_IF_ERROR(member.Start(*slot, transfer, {}));
  return member.Finish(*slot, {});
}

void RunMembers(Setting setting, int size, const std::function<void(Member&)>& body) {
  // The members would inherit an earlier failure of the test, and would all fail too.
  if (testing::Test::HasFailure()) return;
  const SharedMemory<Member::SharedState> shared;
  const NcclDouble nccl;
  std::fflush(nullptr);
  std::vector<pid_t> pids(size);
  for (int index = 0; index < size; ++index) {
    pids[index] = fork();
    ASSERT_GE(pids[index], 0);
    if (pids[index] == 0) RunMember(*shared, setting, index, size, body);
  }
  Supervise(*shared, pids);
  for (const pid_t pid : pids) {
    if (pid == 0) continue;
    kill(pid, SIGKILL);
    waitpid(pid, nullptr, 0);
  }
}

void RunConnected(Setting setting, int size, const std::function<void(Member&)>& body) {
  RunMembers(setting, size, [&](Member& member) {
    ASSERT_OK(member.Connect());
    member.Barrier();
    body(member);
  });
}

void WaitUntil(const std::function<bool()>& condition) {
  while (!condition()) std::this_thread::sleep_for(std::chrono::microseconds(200));
}

std::string EachKind::Name(const testing::TestParamInfo<ParamType>& info) {
  if (info.param.hosts == Setting::Hosts::kOneOverGloo) return "Gloo";
  if (info.param.hosts == Setting::Hosts::kTwo) return "TwoHosts";
  if (info.param.kind == Kind::kCpu) return "SharedMemory";
  return info.param.kind == Kind::kNccl ? "NcclOnDoubles" : "StagedOnDoubles";
}

}  // namespace gradsync::internal
