// The coordinator's daemon.

#include <malloc.h>
#include <pthread.h>
#include <sys/resource.h>

#include <chrono>
#include <csignal>
#include <cstdint>
#include <ctime>
#include <iostream>
#include <optional>
#include <span>
#include <string>

#include "absl/strings/numbers.h"
#include "absl/time/clock.h"
#include "absl/time/time.h"
#include "common/status_macros.h"
#include "common/text.h"
#include "server/dispatcher.h"
#include "server/flags.h"
#include "server/process.h"
#include "server/registry.h"
#include "server/rpc_server.h"

namespace gradsync::server {
namespace {

constexpr const char* kUsage = R"(Usage: gradsyncd [--listen HOST:PORT] [--owner-pid PID]

Coordinates gradsync jobs until SIGTERM or SIGINT. Prints "listening on HOST:PORT" once it serves.

  --listen HOST:PORT  Default 127.0.0.1:29470. Port 0 picks a free one. There is no
                      authentication, so listen only on a network that you trust.
  --owner-pid PID     Serve one job: log nothing, and exit once that process is gone and no
                      rank or launcher is attached.
)";

struct Options {
  Address listen{"127.0.0.1", 29470};
  std::optional<std::uint32_t> owner;
};

absl::StatusOr<Options> ReadOptions(const CommandLine& line) {
  if (!line.words.empty()) {
    return absl::InvalidArgumentError("unexpected argument " + Quote(line.words.front()));
  }
  Options options;
  if (const auto listen = line.flags.find("--listen"); listen != line.flags.end()) {
    GRADSYNC_ASSIGN_OR_RETURN(options.listen, ParseAddress(listen->second));
  }
  if (const auto owner = line.flags.find("--owner-pid"); owner != line.flags.end()) {
    std::int32_t pid = 0;
    if (!absl::SimpleAtoi(owner->second, &pid) || pid <= 0) {
      return absl::InvalidArgumentError("--owner-pid takes a process id, not " +
                                        Quote(owner->second));
    }
    options.owner = pid;
  }
  return options;
}

void LogToStderr(const std::string& entry) {
  // One write, so that the entries of different threads do not mix.
  std::cerr << absl::FormatTime("%Y-%m-%dT%H:%M:%E3SZ ", absl::Now(), absl::UTCTimeZone()) + entry +
                   "\n";
}

// How a process on this host reaches `address`.
Address Dialable(Address address) {
  if (address.host == "0.0.0.0" || address.host == "[::]") address.host = "127.0.0.1";
  return address;
}

int Serve(const Options& options) {
  // Blocked before any thread starts, so that only the loop below sees them.
  sigset_t stop_signals;
  sigemptyset(&stop_signals);
  sigaddset(&stop_signals, SIGTERM);
  sigaddset(&stop_signals, SIGINT);
  pthread_sigmask(SIG_BLOCK, &stop_signals, nullptr);
  std::signal(SIGPIPE, SIG_IGN);
  // Each rank takes a descriptor, and the usual soft limit is 1,024.
  if (rlimit files = {}; getrlimit(RLIMIT_NOFILE, &files) == 0) {
    files.rlim_cur = files.rlim_max;
    setrlimit(RLIMIT_NOFILE, &files);
  }

  const Dispatcher::Log log = options.owner ? [](const std::string&) {} : LogToStderr;
  Dispatcher dispatcher(log);
  const auto server = RpcServer::Start(options.listen, dispatcher);
  if (!server.ok()) {
    std::cerr << "gradsyncd: " << server.status().message() << "\n";
    return kExitFailure;
  }
  const Address& address = (*server)->address();
  const auto registration = Registration::Create(DefaultRegistry(), Dialable(address).ToString());
  if (!registration.ok()) {
    log("gradsyncctl will need --coordinator: " + std::string(registration.status().message()));
  }
  std::cout << "listening on " << address.ToString() << "\n" << std::flush;

  const timespec tick = absl::ToTimespec(absl::FromChrono(kTickInterval));
  bool orphaned = false;
  for (std::uint64_t ticks = 1; sigtimedwait(&stop_signals, nullptr, &tick) < 0; ++ticks) {
    dispatcher.Tick();
    // A large job's registrations all arrive at once, and the heap would keep their size.
    if (ticks % (std::chrono::seconds(5) / kTickInterval) == 0) malloc_trim(0);
    orphaned = orphaned || (options.owner && ProcessIsGone(*options.owner));
    if (orphaned && !dispatcher.HasWorkers()) break;
  }
  log("shutting down");
  return 0;
}

int Main(std::span<char* const> arguments) {
  const absl::StatusOr<CommandLine> line =
      ParseCommandLine(arguments, {"--listen", "--owner-pid"}, {});
  const absl::StatusOr<Options> options = line.ok() ? ReadOptions(*line) : line.status();
  if (!options.ok()) {
    std::cerr << "gradsyncd: " << options.status().message() << "\nTry gradsyncd --help.\n";
    return kExitUsage;
  }
  if (line->flags.contains("--help")) {
    std::cout << kUsage;
  } else if (line->flags.contains("--version")) {
    std::cout << "gradsyncd " GRADSYNC_VERSION "\n";
  } else {
    return Serve(*options);
  }
  return 0;
}

}  // namespace
}  // namespace gradsync::server

int main(int argc, char** argv) { return gradsync::server::Main({argv + 1, argv + argc}); }
