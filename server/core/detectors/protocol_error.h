// Findings for a job that cannot go on because of what it sent.
#ifndef GRADSYNC_SERVER_CORE_DETECTORS_PROTOCOL_ERROR_H_
#define GRADSYNC_SERVER_CORE_DETECTORS_PROTOCOL_ERROR_H_

#include <cstddef>
#include <cstdint>
#include <string>

#include "gradsync/v1/finding.pb.h"
#include "server/core/state/rank.h"

namespace gradsync::server {

v1::Finding MalformedMessage(std::uint32_t rank, const std::string& problem, const Roster& roster);

// The answer to an exchange would take `bytes`, which no stream carries.
v1::Finding OversizedExchange(std::size_t bytes);

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_CORE_DETECTORS_PROTOCOL_ERROR_H_
