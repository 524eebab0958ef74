// The finding for a job that cannot go on because of a message that it sent.
#ifndef GRADSYNC_SERVER_CORE_DETECTORS_PROTOCOL_ERROR_H_
#define GRADSYNC_SERVER_CORE_DETECTORS_PROTOCOL_ERROR_H_

#include <cstdint>
#include <string>

#include "gradsync/v1/finding.pb.h"
#include "server/core/state/rank.h"

namespace gradsync::server {

v1::Finding MalformedMessage(std::uint32_t rank, const std::string& problem, const Roster& roster);

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_CORE_DETECTORS_PROTOCOL_ERROR_H_
