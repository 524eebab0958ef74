// gradsyncd, the coordinator's daemon. This file builds its parts, connects them, and runs the
// timer loop until the daemon is stopped.

#include <malloc.h>
#include <pthread.h>
#include <spdlog/spdlog.h>
#include <sys/resource.h>

#include <algorithm>
#include <chrono>
#include <csignal>
#include <cstdint>
#include <ctime>
#include <iostream>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "absl/time/time.h"
#include "common/bounded_wait.h"
#include "common/status_macros.h"
#include "server/daemon/logging.h"
#include "server/daemon/options.h"
#include "server/history/directory.h"
#include "server/os/process.h"
#include "server/os/registry.h"
#include "server/rpc/rpc_server.h"
#include "server/service/local_admin.h"
#include "server/web/daemon_site.h"
#include "server/web/http_server.h"

namespace gradsync::server {
namespace {

constexpr std::chrono::seconds kSnapshotInterval{10};
constexpr std::chrono::seconds kTrimInterval{5};

// The address that a client on this host should connect to, for a server that listens on `address`.
Address Dialable(Address address) {
  if (address.host == "0.0.0.0" || address.host == "[::]") address.host = "127.0.0.1";
  return address;
}

// Blocks SIGTERM and SIGINT, and returns them as a set. Call this before any thread starts, so that
// all threads inherit the mask and only sigtimedwait() receives these signals.
sigset_t BlockStopSignals() {
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGTERM);
  sigaddset(&signals, SIGINT);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);  // A write past `ulimit -f` then fails, as on a full disk.
  return signals;
}

// Raises the limit on open files as far as is allowed, and returns the new limit. Each rank's
// connection takes a descriptor, and the usual soft limit is only 1,024.
rlim_t RaiseDescriptorLimit() {
  rlimit files = {};
  getrlimit(RLIMIT_NOFILE, &files);
  const rlimit raised = {files.rlim_max, files.rlim_max};
  return setrlimit(RLIMIT_NOFILE, &raised) == 0 ? files.rlim_max : files.rlim_cur;
}

// Returns null if no history is to be kept on disk.
History::Pointer OpenHistory(const DaemonOptions& options) {
  if (!options.data_dir) return nullptr;
  if (options.is_launch) {
    RunDetached([root = options.data_dir->parent_path(), retention = options.retention] {
      PruneLaunches(root, retention);
    }).wait_for(kLongestWaitForDisk);
  }
  return History::Open(*options.data_dir, options.retention,
                       options.owner_pid != 0 ? NewOwnerLogger() : spdlog::default_logger());
}

absl::StatusOr<std::unique_ptr<RegistryEntry>> AddToRegistry(LocalCoordinator coordinator) {
  auto entry = RunDetached([coordinator = std::move(coordinator)] {
    return RegistryEntry::Create(DefaultRegistry(), coordinator);
  });
  // The registry entry can hold the only copy of the admin token, so wait longer for it than for
  // other files.
  if (IsReadyWithin(entry, 5 * kLongestWaitForDisk)) return entry.get();
  return absl::UnavailableError("the runtime directory does not answer");
}

// Does the periodic work until a stop signal arrives. If `owner_pid` is not zero, also returns once
// that process has ended and no rank or launcher is attached.
void RunUntilStopped(const sigset_t& stop_signals, std::uint32_t owner_pid, RpcServer& server,
                     const Services& services) {
  const timespec tick = absl::ToTimespec(absl::FromChrono(kTickInterval));
  const auto has_workers = [](const Coordinator& core) { return core.has_workers(); };
  bool orphaned = false;
  for (std::uint64_t ticks = 1; sigtimedwait(&stop_signals, nullptr, &tick) < 0; ++ticks) {
    services.dispatcher.Tick();
    server.Tick();
    services.pending_connections.Expire(std::chrono::steady_clock::now());
    if (services.history != nullptr && ticks % (kSnapshotInterval / kTickInterval) == 0) {
      services.dispatcher.Snapshot();
    }
    // Give freed memory back to the system. A large job's ranks all register their models at once,
    // and the heap would otherwise stay at that peak.
    if (ticks % (kTrimInterval / kTickInterval) == 0) malloc_trim(0);
    orphaned = orphaned || (owner_pid != 0 && ProcessIsGone(owner_pid));
    if (orphaned && !services.dispatcher.Inspect(has_workers)) break;
  }
  spdlog::info("shutting down");
  services.dispatcher.Snapshot();
}

absl::Status Serve(const DaemonOptions& options) {
  StartLogging(options.log_level);
  RpcServer::PrepareProcess();
  const sigset_t stop_signals = BlockStopSignals();
  const rlim_t descriptors = RaiseDescriptorLimit();
  GRADSYNC_ASSIGN_OR_RETURN(Listener listener, Listen(options.listen));
  const Address address = listener.address;
  std::optional<Listener> http_listener;
  if (options.http) {
    GRADSYNC_ASSIGN_OR_RETURN(http_listener, Listen(*options.http));
  }

  const History::Pointer history = OpenHistory(options);
  Counters counters;
  Dispatcher dispatcher(options.limits, [&](std::vector<HistoryRecord> records) {
    for (const HistoryRecord& record : records) {
      if (record.finding) counters.Count(*record.finding);
    }
    return history == nullptr ? nullptr : history->Append(std::move(records));
  });
  if (history != nullptr) {
    for (const HistoryRecord& job : history->interrupted()) dispatcher.Expect(job);
  }
  LocalAdmin admin(address.ToString(), dispatcher, history.get());
  PendingConnections pending_connections(
      std::min<rlim_t>(options.limits.unregistered, descriptors / 2), counters);
  const Services services{dispatcher,          admin,   history.get(), options.tokens, options.tls,
                          pending_connections, counters};

  GRADSYNC_ASSIGN_OR_RETURN(const auto server, RpcServer::Start(std::move(listener), services));
  std::string announcement = "listening on " + address.ToString() + "\n";
  std::unique_ptr<HttpServer> http_server;
  if (http_listener) {
    announcement +=
        options.tls.certificate.empty() ? "dashboard on http://" : "dashboard on https://";
    announcement += http_listener->address.ToString() + "/\n";
    GRADSYNC_ASSIGN_OR_RETURN(
        http_server, HttpServer::Start(*std::move(http_listener), options.tls, pending_connections,
                                       DaemonSite(services)));
    if (options.generated_admin_token) {
      spdlog::warn("the dashboard and the metrics need --admin-token-file");
    }
  }
  const auto entry = AddToRegistry({Dialable(address).ToString(),
                                    options.generated_admin_token ? options.tokens.admin : "",
                                    !options.tls.certificate.empty()});
  if (!entry.ok()) {
    spdlog::warn("gradsyncctl will not find this coordinator by itself: {}",
                 std::string(entry.status().message()));
  }
  // A job that starts its own coordinator waits for the "listening on" line and reads the port from
  // it. So the line goes to standard output, whatever the log level.
  std::cout << announcement << std::flush;
  RunUntilStopped(stop_signals, options.owner_pid, *server, services);
  return absl::OkStatus();
}

absl::Status RunDaemon(std::span<const std::string> arguments) {
  GRADSYNC_ASSIGN_OR_RETURN(const auto request, ReadDaemonOptions(arguments));
  if (const auto* options = std::get_if<DaemonOptions>(&request)) return Serve(*options);
  if (const auto* help = std::get_if<HelpText>(&request)) std::cout << help->text;
  return absl::OkStatus();
}

int Main(const std::vector<std::string>& arguments) {
  const absl::Status status = RunDaemon(arguments);
  if (status.ok()) return 0;
  std::cerr << "gradsyncd: " << status.message() << "\n";
  if (!absl::IsInvalidArgument(status)) return kExitFailure;
  std::cerr << "Try gradsyncd --help.\n";
  return kExitUsage;
}

}  // namespace
}  // namespace gradsync::server

int main(int argc, char** argv) { return gradsync::server::Main({argv + 1, argv + argc}); }
