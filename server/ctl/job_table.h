// Jobs in brief, for people.
#ifndef GRADSYNC_SERVER_CTL_JOB_TABLE_H_
#define GRADSYNC_SERVER_CTL_JOB_TABLE_H_

#include <string>

#include "gradsync/v1/admin.pb.h"

namespace gradsync::server {

// A heading, and a line for each job.
std::string RenderJobs(const v1::ListJobsResponse& list);

// One line on how far the job has come.
std::string RenderProgress(const v1::JobSummary& job);

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_CTL_JOB_TABLE_H_
