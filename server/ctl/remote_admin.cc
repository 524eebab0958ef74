#include "server/ctl/remote_admin.h"

#include <google/protobuf/wrappers.pb.h>
#include <grpcpp/generic/generic_stub.h>

#include <chrono>
#include <utility>

#include "absl/strings/str_cat.h"
#include "common/grpc_client.h"
#include "common/grpc_log.h"
#include "common/text.h"
#include "gradsync/v1/admin.grpc.pb.h"

namespace gradsync::server {
namespace {

constexpr std::chrono::seconds kCallDeadline{5};

absl::StatusOr<std::shared_ptr<grpc::Channel>> ChannelTo(const Endpoint& endpoint) {
  SilenceGrpcLog();
  return NewChannel(endpoint.address, endpoint.tls);
}

// Turns the status of a failed call into an error for the user.
absl::Status Explain(const grpc::Status& status, const Endpoint& endpoint) {
  const std::string message = Printable(status.error_message());
  const std::string unreachable =
      absl::StrCat("cannot reach a coordinator at ", endpoint.address, ": ");
  switch (status.error_code()) {
    case grpc::StatusCode::DEADLINE_EXCEEDED:
      return absl::UnavailableError(
          absl::StrCat(unreachable, "no answer within ", kCallDeadline.count(), " s"));
    case grpc::StatusCode::UNAVAILABLE:
    case grpc::StatusCode::UNIMPLEMENTED:
      return absl::UnavailableError(
          absl::StrCat(unreachable, message, ".", TlsAdvice(endpoint.tls, message)));
    case grpc::StatusCode::UNAUTHENTICATED:
      return absl::UnauthenticatedError(
          absl::StrCat("the coordinator at ", endpoint.address, " refused: ", message));
    default:
      return {static_cast<absl::StatusCode>(status.error_code()), message};
  }
}

class RemoteAdmin final : public Admin {
 public:
  RemoteAdmin(Endpoint endpoint, const std::shared_ptr<grpc::Channel>& channel)
      : endpoint_(std::move(endpoint)), stub_(channel) {}

  absl::StatusOr<v1::GetStatusResponse> GetStatus(const v1::GetStatusRequest& request) override {
    return Call(&Stub::GetStatus, request);
  }
  absl::StatusOr<v1::ListJobsResponse> ListJobs(const v1::ListJobsRequest& request) override {
    return Call(&Stub::ListJobs, request);
  }
  absl::StatusOr<v1::GetJobResponse> GetJob(const v1::GetJobRequest& request) override {
    return Call(&Stub::GetJob, request);
  }
  absl::StatusOr<v1::ListFindingsResponse> ListFindings(
      const v1::ListFindingsRequest& request) override {
    return Call(&Stub::ListFindings, request);
  }
  absl::StatusOr<v1::GetStacksResponse> GetStacks(const v1::GetStacksRequest& request) override {
    return Call(&Stub::GetStacks, request);
  }
  absl::StatusOr<v1::AbortJobResponse> AbortJob(const v1::AbortJobRequest& request) override {
    return Call(&Stub::AbortJob, request);
  }

 private:
  using Stub = v1::AdminService::Stub;

  template <typename Request, typename Response>
  absl::StatusOr<Response> Call(grpc::Status (Stub::*method)(grpc::ClientContext*, const Request&,
                                                             Response*),
                                const Request& request) {
    grpc::ClientContext context;
    context.set_deadline(std::chrono::system_clock::now() + kCallDeadline);
    AttachToken(endpoint_.admin_token, context);
    Response response;
    const grpc::Status status = (stub_.*method)(&context, request, &response);
    if (!status.ok()) return Explain(status, endpoint_);
    return response;
  }

  const Endpoint endpoint_;
  Stub stub_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Admin>> Dial(const Endpoint& endpoint) {
  GRADSYNC_ASSIGN_OR_RETURN(const auto channel, ChannelTo(endpoint));
  return std::make_unique<RemoteAdmin>(endpoint, channel);
}

absl::Status CheckHealth(const Endpoint& endpoint) {
  // gRPC installs no headers for the messages of grpc.health.v1. These wrapper types are encoded in
  // the same way, so they stand in for the request and the response.
  google::protobuf::StringValue service;
  google::protobuf::Int32Value state;
  constexpr int kServing = 1;
  service.set_value(v1::AdminService::service_full_name());
  GRADSYNC_ASSIGN_OR_RETURN(const auto channel, ChannelTo(endpoint));
  grpc::ClientContext context;
  context.set_deadline(std::chrono::system_clock::now() + kCallDeadline);
  grpc::TemplatedGenericStub<google::protobuf::StringValue, google::protobuf::Int32Value> stub(
      channel);
  grpc::CompletionQueue queue;
  const auto call =
      stub.PrepareUnaryCall(&context, "/grpc.health.v1.Health/Check", service, &queue);
  grpc::Status status;
  call->StartCall();
  call->Finish(&state, &status, &status);
  queue.Shutdown();
  void* tag = nullptr;
  for (bool ok = false; queue.Next(&tag, &ok);) {
  }
  if (!status.ok()) return Explain(status, endpoint);
  if (state.value() == kServing) return absl::OkStatus();
  return absl::UnavailableError(
      absl::StrCat("the coordinator at ", endpoint.address, " is shutting down"));
}

}  // namespace gradsync::server
