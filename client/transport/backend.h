// What a way of moving tensors must provide to become a Transport.
#ifndef GRADSYNC_CLIENT_TRANSPORT_BACKEND_H_
#define GRADSYNC_CLIENT_TRANSPORT_BACKEND_H_

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/transport/monitor.h"
#include "client/transport/transport.h"

namespace gradsync::internal {

// Connects a backend: a Transport that may assume valid options and arguments, its own slots, no
// earlier failure, and that it is not in a forked child. It records in `monitor` only what fails
// on its own thread. After any failure its Abort() is called, possibly more than once.
using BackendConnector = std::function<absl::StatusOr<std::unique_ptr<Transport>>(
    const TransportOptions& options, const std::shared_ptr<Monitor>& monitor)>;

// Connects a backend, and wraps it in the checks that uphold those assumptions.
absl::StatusOr<std::unique_ptr<Transport>> ConnectBackend(TransportOptions options,
                                                          const BackendConnector& connect);

// Calls `options.exchange`, whose failure is an abort, and checks that every member answered.
absl::StatusOr<std::vector<std::string>> Exchange(const TransportOptions& options, Monitor& monitor,
                                                  std::string value);

// Differs between members that disagree about what `transfer` moves.
std::uint64_t DigestOf(const Transfer& transfer);

// The elements and bytes in the flat array of `transfer`, among `size` members.
std::int64_t ResultCount(const Transfer& transfer, int size);
std::int64_t ResultBytes(const Transfer& transfer, int size);

// The byte of that array at which `member`'s own part begins.
std::int64_t ContributionOffset(const Transfer& transfer, int member);

inline std::int64_t DivideRoundingUp(std::int64_t a, std::int64_t b) { return (a + b - 1) / b; }

}  // namespace gradsync::internal

#endif  // GRADSYNC_CLIENT_TRANSPORT_BACKEND_H_
