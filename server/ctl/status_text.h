// A coordinator's status, for people.
#ifndef GRADSYNC_SERVER_CTL_STATUS_TEXT_H_
#define GRADSYNC_SERVER_CTL_STATUS_TEXT_H_

#include <cstdint>
#include <string>

#include "gradsync/v1/admin.pb.h"

namespace gradsync::server {

// Whole lines. Long lists are cut short; the message itself has everything.
std::string RenderStatus(const v1::GetStatusResponse& status);

std::string RenderFindings(const v1::ListFindingsResponse& list);
std::string RenderStacks(const v1::GetStacksResponse& stacks);

// Such as: job "bert" (0123456789ab, generation 2)
std::string NameJob(const std::string& name, std::uint32_t generation, const std::string& id);

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_CTL_STATUS_TEXT_H_
