// Renders one-line summaries of jobs, for `gradsyncctl jobs` and `gradsyncctl watch`.
#ifndef GRADSYNC_SERVER_CTL_JOB_TABLE_H_
#define GRADSYNC_SERVER_CTL_JOB_TABLE_H_

#include <string>

#include "gradsync/v1/admin.pb.h"

namespace gradsync::server {

// A table with a heading and a line for each job.
std::string RenderJobs(const v1::ListJobsResponse& list);

// One line with the job's state, its number of steps and its speed.
std::string RenderProgress(const v1::JobSummary& job);

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_CTL_JOB_TABLE_H_
