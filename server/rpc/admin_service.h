// The gRPC service for operators. It checks each call's token and passes the call to an Admin.
#ifndef GRADSYNC_SERVER_RPC_ADMIN_SERVICE_H_
#define GRADSYNC_SERVER_RPC_ADMIN_SERVICE_H_

#include <utility>

#include "gradsync/v1/admin.grpc.pb.h"
#include "server/rpc/authenticator.h"
#include "server/service/admin.h"

namespace gradsync::server {

// Uses gRPC's synchronous API, and so its thread pool, because some calls read a disk or wait for
// ranks. `admin` and `authenticator` must outlive this object.
class AdminService final : public v1::AdminService::Service {
 public:
  AdminService(Admin& admin, const Authenticator& authenticator)
      : admin_(admin), authenticator_(authenticator) {}

  grpc::Status GetStatus(grpc::ServerContext* context, const v1::GetStatusRequest* request,
                         v1::GetStatusResponse* response) override {
    return Serve(&Admin::GetStatus, *context, *request, *response);
  }
  grpc::Status ListJobs(grpc::ServerContext* context, const v1::ListJobsRequest* request,
                        v1::ListJobsResponse* response) override {
    return Serve(&Admin::ListJobs, *context, *request, *response);
  }
  grpc::Status GetJob(grpc::ServerContext* context, const v1::GetJobRequest* request,
                      v1::GetJobResponse* response) override {
    return Serve(&Admin::GetJob, *context, *request, *response);
  }
  grpc::Status ListFindings(grpc::ServerContext* context, const v1::ListFindingsRequest* request,
                            v1::ListFindingsResponse* response) override {
    return Serve(&Admin::ListFindings, *context, *request, *response);
  }
  grpc::Status GetStacks(grpc::ServerContext* context, const v1::GetStacksRequest* request,
                         v1::GetStacksResponse* response) override {
    return Serve(&Admin::GetStacks, *context, *request, *response);
  }
  grpc::Status AbortJob(grpc::ServerContext* context, const v1::AbortJobRequest* request,
                        v1::AbortJobResponse* response) override {
    return Serve(&Admin::AbortJob, *context, *request, *response);
  }

 private:
  template <typename Request, typename Response>
  grpc::Status Serve(absl::StatusOr<Response> (Admin::*call)(const Request&),
                     const grpc::ServerContext& context, const Request& request,
                     Response& response) {
    if (grpc::Status admitted = authenticator_.CheckAdmin(context); !admitted.ok()) return admitted;
    absl::StatusOr<Response> answer = (admin_.*call)(request);
    if (!answer.ok()) return ToGrpc(answer.status());
    response = *std::move(answer);
    return grpc::Status::OK;
  }

  Admin& admin_;
  const Authenticator& authenticator_;
};

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_RPC_ADMIN_SERVICE_H_
