// A coordinator's status, for people.
#ifndef GRADSYNC_SERVER_STATUS_TEXT_H_
#define GRADSYNC_SERVER_STATUS_TEXT_H_

#include <string>

#include "gradsync/v1/admin.pb.h"

namespace gradsync::server {

// Whole lines. Long lists are cut short; the message itself has everything.
std::string RenderStatus(const v1::GetStatusResponse& status);

// Each job's findings, as text or as one JSON object to a line.
std::string RenderFindings(const v1::GetStatusResponse& status, bool json);

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_STATUS_TEXT_H_
