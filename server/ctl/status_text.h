// Renders the text of `gradsyncctl status`, `findings` and `stacks`. Each result ends in a newline,
// and escapes control characters in text that came from jobs.
#ifndef GRADSYNC_SERVER_CTL_STATUS_TEXT_H_
#define GRADSYNC_SERVER_CTL_STATUS_TEXT_H_

#include <cstdint>
#include <string>

#include "gradsync/v1/admin.pb.h"

namespace gradsync::server {

// Long lists of parameters are cut short. `--json` prints them in full.
std::string RenderStatus(const v1::GetStatusResponse& status);

std::string RenderFindings(const v1::ListFindingsResponse& list);
std::string RenderStacks(const v1::GetStacksResponse& stacks);

// Names a job for people, as in: job "bert" (0123456789ab, generation 2)
std::string NameJob(const std::string& name, std::uint32_t generation, const std::string& id);

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_CTL_STATUS_TEXT_H_
