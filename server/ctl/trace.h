// Renders a job's steps in the Trace Event Format, which Perfetto and chrome://tracing open.
#ifndef GRADSYNC_SERVER_CTL_TRACE_H_
#define GRADSYNC_SERVER_CTL_TRACE_H_

#include <string>

#include "gradsync/v1/admin.pb.h"

namespace gradsync::server {

// The trace shows each group as a process and each rank as a thread. Only durations are measured,
// as ranks' clocks are never compared. So steps are laid end to end from time zero, and findings
// are placed after the last step.
std::string RenderTrace(const v1::GetJobResponse& detail);

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_CTL_TRACE_H_
