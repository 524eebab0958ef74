// The gRPC service to which each rank and launcher keeps one stream open. It passes their messages
// to the Dispatcher, and sends them the Dispatcher's.
#ifndef GRADSYNC_SERVER_RPC_WORKER_SERVICE_H_
#define GRADSYNC_SERVER_RPC_WORKER_SERVICE_H_

#include <functional>
#include <map>

#include "common/mutex.h"
#include "gradsync/v1/worker.grpc.pb.h"
#include "server/core/base/clock_types.h"
#include "server/rpc/authenticator.h"
#include "server/service/dispatcher.h"

namespace gradsync::server {

// Thread-safe. `dispatcher` and `authenticator` must outlive this object.
class WorkerService final
    : public v1::WorkerService::WithRawCallbackMethod_Attach<v1::WorkerService::Service> {
 public:
  WorkerService(Dispatcher& dispatcher, const Authenticator& authenticator)
      : dispatcher_(dispatcher), authenticator_(authenticator) {}

  using WithRawCallbackMethod_Attach::Attach;
  grpc::ServerBidiReactor<grpc::ByteBuffer, grpc::ByteBuffer>* Attach(
      grpc::CallbackServerContext* context) override;

  // Runs the scheduled work that is due. That work resumes streams that the rate limiter paused,
  // and cancels streams whose clients do not read.
  void Tick();

 private:
  class Stream;

  // Has the first Tick() at or after `when` run `work`.
  void Schedule(Time when, std::function<void()> work);

  Dispatcher& dispatcher_;
  const Authenticator& authenticator_;
  Mutex mutex_;
  std::multimap<Time, std::function<void()>> scheduled_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_RPC_WORKER_SERVICE_H_
