#include "client/control/hello.h"

#include <unistd.h>

#include <array>
#include <climits>
#include <cstdint>
#include <random>

#include "absl/strings/str_cat.h"
#include "client/base/utf8.h"
#include "common/policy.h"
#include "common/protocol.h"
#include "common/status_macros.h"

namespace gradsync::internal {
namespace {

v1::JobKey KeyOf(const WorkerOptions& options) {
  v1::JobKey key;
  key.set_name(PrintableExcerpt(options.job));
  key.set_launch_id(options.launch_id);
  key.set_secret(options.job_secret);
  key.set_generation(options.generation);
  key.set_world_size(options.world_size);
  return key;
}

v1::Process LocalProcess(int rank, int pid) {
  std::array<char, HOST_NAME_MAX + 1> host = {};
  gethostname(host.data(), HOST_NAME_MAX);
  v1::Process process;
  process.set_rank(rank);
  process.set_host(PrintableExcerpt(host.data()));
  process.set_pid(pid);
  return process;
}

v1::Attempt FirstAttempt() {
  std::random_device source;
  v1::Attempt attempt;
  attempt.set_incarnation(std::uniform_int_distribution<std::uint64_t>(1)(source));
  return attempt;
}

}  // namespace

absl::StatusOr<v1::AttachRequest> RankHello(const WorkerOptions& options, bool has_stacks) {
  if (options.rank < 0 || options.rank >= options.world_size) {
    return absl::InvalidArgumentError(
        absl::StrCat("rank ", options.rank, " is not in a job of ", options.world_size, " ranks"));
  }
  if (options.timeout.count() <= 0 || options.stall_warning.count() < 0 ||
      options.hang_timeout.count() < 0 || options.silence_timeout.count() < 0) {
    return absl::InvalidArgumentError("the timeouts and the stall warning must be positive");
  }
  if (const DType wire_dtype = options.wire_dtype.value_or(DType::kFloat16);
      wire_dtype != DType::kFloat16 && wire_dtype != DType::kBFloat16) {
    return absl::InvalidArgumentError("wire_dtype must be float16 or bfloat16");
  }
  v1::AttachRequest request;
  v1::Hello& hello = *request.mutable_hello();
  hello.set_protocol_version(kProtocolVersion);
  *hello.mutable_job() = KeyOf(options);
  *hello.mutable_process() = LocalProcess(options.rank, getpid());
  *hello.mutable_attempt() = FirstAttempt();
  hello.set_pid_space(PidSpace());
  hello.set_timeout_ms(options.timeout.count());
  hello.set_has_stacks(has_stacks);
  hello.set_delays_messages(true);
  hello.mutable_settings()->set_stall_warning_ms(options.stall_warning.count());
  hello.mutable_settings()->set_hang_timeout_ms(options.hang_timeout.count());
  hello.mutable_settings()->set_silence_timeout_ms(options.silence_timeout.count());
  GRADSYNC_RETURN_IF_ERROR(ParsePolicies(options.policies, *hello.mutable_settings()));
  return request;
}

v1::AttachRequest LauncherHello(const WorkerOptions& options, const std::map<int, int>& pids) {
  v1::AttachRequest request;
  v1::LauncherHello& hello = *request.mutable_launcher_hello();
  hello.set_protocol_version(kProtocolVersion);
  *hello.mutable_job() = KeyOf(options);
  *hello.mutable_attempt() = FirstAttempt();
  for (const auto& [rank, pid] : pids) *hello.add_processes() = LocalProcess(rank, pid);
  return request;
}

void CountAttempt(v1::AttachRequest& hello) {
  v1::Attempt& attempt = hello.has_hello() ? *hello.mutable_hello()->mutable_attempt()
                                           : *hello.mutable_launcher_hello()->mutable_attempt();
  attempt.set_number(attempt.number() + 1);
}

}  // namespace gradsync::internal
