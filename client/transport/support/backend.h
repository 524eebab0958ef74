// What every class in backends/ is connected through: checks of arguments, earlier failures and
// forks. docs/contributing.md lists the steps of adding a transport.
#ifndef GRADSYNC_CLIENT_TRANSPORT_SUPPORT_BACKEND_H_
#define GRADSYNC_CLIENT_TRANSPORT_SUPPORT_BACKEND_H_

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/transport/support/monitor.h"
#include "client/transport/transport.h"

namespace gradsync::internal {

// Creates a backend and connects it to the other members.
//
// A backend is a Transport that may assume that its options and arguments are valid, that each slot
// it is given came from its own NewSlot(), that nothing has failed before, and that the process is
// not a forked child. It simply returns errors to its caller, and calls `monitor->Fail()` only for
// an error on a thread of its own. After any failure its Abort() is called, possibly more than
// once.
using BackendConnector = std::function<absl::StatusOr<std::unique_ptr<Transport>>(
    const TransportOptions& options, const std::shared_ptr<Monitor>& monitor)>;

// Calls `connect`, and wraps the resulting backend in the checks that uphold those assumptions.
// Fails with INVALID_ARGUMENT if `options` are not valid.
absl::StatusOr<std::unique_ptr<Transport>> ConnectBackend(TransportOptions options,
                                                          const BackendConnector& connect);

// Gives `value` to all members through `options.exchange`, and returns every member's value,
// indexed by member. A failure of the exchange aborts `monitor`. A group of one needs no
// `options.exchange`.
absl::StatusOr<std::vector<std::string>> Exchange(const TransportOptions& options, Monitor& monitor,
                                                  std::string value);

// Implements Transport::NewNonFiniteFlags() for host memory.
NonFiniteFlags NewHostFlags(std::size_t count);

}  // namespace gradsync::internal

#endif  // GRADSYNC_CLIENT_TRANSPORT_SUPPORT_BACKEND_H_
