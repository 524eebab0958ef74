// Joins gRPC's streams to a dispatcher.
#ifndef GRADSYNC_SERVER_RPC_WORKER_SERVICE_H_
#define GRADSYNC_SERVER_RPC_WORKER_SERVICE_H_

#include <functional>
#include <map>
#include <mutex>

#include "gradsync/v1/worker.grpc.pb.h"
#include "server/core/base/clock_types.h"
#include "server/rpc/gate.h"
#include "server/service/dispatcher.h"

namespace gradsync::server {

class WorkerService final
    : public v1::WorkerService::WithRawCallbackMethod_Attach<v1::WorkerService::Service> {
 public:
  WorkerService(Dispatcher& dispatcher, const Gate& gate) : dispatcher_(dispatcher), gate_(gate) {}

  using WithRawCallbackMethod_Attach::Attach;
  grpc::ServerBidiReactor<grpc::ByteBuffer, grpc::ByteBuffer>* Attach(
      grpc::CallbackServerContext* context) override;

  // Resumes the streams whose pause is over, and cancels those that have not taken their end.
  void Tick();

 private:
  class Stream;

  void Schedule(Time when, std::function<void()> work);

  Dispatcher& dispatcher_;
  const Gate& gate_;
  std::mutex mutex_;  // Guards `scheduled_`.
  std::multimap<Time, std::function<void()>> scheduled_;
};

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_RPC_WORKER_SERVICE_H_
