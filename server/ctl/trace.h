// A job's steps in the Trace Event Format, which Perfetto and chrome://tracing open.
#ifndef GRADSYNC_SERVER_CTL_TRACE_H_
#define GRADSYNC_SERVER_CTL_TRACE_H_

#include <string>

#include "gradsync/v1/admin.pb.h"

namespace gradsync::server {

// A process for each group and a thread for each rank. Durations are measured, but steps are laid
// end to end from zero, and findings come at the end: ranks' clocks are never compared.
std::string RenderTrace(const v1::GetJobResponse& detail);

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_CTL_TRACE_H_
