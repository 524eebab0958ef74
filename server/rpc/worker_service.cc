#include "server/rpc/worker_service.h"

#include <array>
#include <chrono>
#include <cstddef>
#include <list>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "server/service/rate_limiter.h"

namespace gradsync::server {
namespace {

using Reactor = grpc::ServerBidiReactor<grpc::ByteBuffer, grpc::ByteBuffer>;

// A stream is cancelled if this much is waiting to be sent to it, or if it has not read its last
// messages this long after it was closed. Otherwise a client that stops reading could hold any
// amount of memory for ever.
constexpr std::size_t kMaxUnsentMessages = 1U << 16U;
constexpr std::size_t kMaxUnsentBytes = 256U << 20U;
constexpr std::chrono::seconds kLongestWaitToClose{10};

// Converts a message for gRPC. A large shared part is not copied: the buffer keeps a reference to
// it.
grpc::ByteBuffer BufferOf(EncodedResponse message) {
  using Shared = std::shared_ptr<const std::string>;
  constexpr std::size_t kWorthSharing = 1024;
  if (message.shared != nullptr && message.shared->size() < kWorthSharing) {
    message.own += *std::exchange(message.shared, nullptr);
  }
  std::array slices = {grpc::Slice(message.own), grpc::Slice()};
  if (message.shared == nullptr) return {slices.data(), 1};
  auto* const kept = new Shared(std::move(message.shared));
  slices[1] = grpc::Slice(
      const_cast<char*>((*kept)->data()), (*kept)->size(),
      [](void* owner) { delete static_cast<Shared*>(owner); }, kept);
  return {slices.data(), slices.size()};
}

std::size_t BytesOf(const EncodedResponse& message) {
  return message.own.size() + (message.shared == nullptr ? 0 : message.shared->size());
}

// Counts a stream's final status in the metrics, if that status is a refusal.
void CountRefusal(const absl::Status& status, Counters& counters) {
  if (absl::IsInvalidArgument(status)) counters.Count(Refusal::kMalformed);
  if (absl::IsAlreadyExists(status)) counters.Count(Refusal::kConflict);
  if (absl::IsResourceExhausted(status)) counters.Count(Refusal::kLimit);
}

// A stream that ends at once with an error.
class RefusedStream final : public Reactor {
 public:
  explicit RefusedStream(const grpc::Status& reason) { Finish(reason); }

 private:
  void OnDone() override { delete this; }
};

}  // namespace

// One client's stream. It reads raw bytes and parses them itself, because gRPC would report a
// message that does not parse as an ordinary end of the stream.
class WorkerService::Stream final : public Reactor,
                                    public Outbox,
                                    public std::enable_shared_from_this<Stream> {
 public:
  // The stream owns itself until gRPC is done with it.
  static Stream* Start(WorkerService& service, grpc::CallbackServerContext& context) {
    const auto stream = std::make_shared<Stream>(service, context);
    stream->self_ = stream;
    stream->id_ = service.dispatcher_.Open(stream);
    stream->ReadUnlessClosing();
    return stream.get();
  }

  Stream(WorkerService& service, grpc::CallbackServerContext& context)
      : service_(service), context_(context) {}

  void Enqueue(EncodedResponse message) override {
    const MutexLock lock(mutex_);
    if (!writable_) return;
    unsent_bytes_ += BytesOf(message);
    unsent_.push_back(std::move(message));
    if (unsent_.size() <= kMaxUnsentMessages && unsent_bytes_ <= kMaxUnsentBytes) return;
    StopWriting();
    RunLater({}, &Stream::Cancel);
  }

  void EnqueueClose(absl::Status status) override {
    CountRefusal(status, service_.authenticator_.counters);
    const MutexLock lock(mutex_);
    closing_ = ToGrpc(status);
    if (busy_ || !unsent_.empty())
      RunLater(std::chrono::steady_clock::now() + kLongestWaitToClose, &Stream::Cancel);
  }

  void Flush() override {
    std::optional<EncodedResponse> message;
    grpc::Status final_status;
    {
      const MutexLock lock(mutex_);
      if (busy_) return;
      if (!unsent_.empty()) {
        message = std::move(unsent_.front());
        unsent_.pop_front();
        unsent_bytes_ -= BytesOf(*message);
      } else if (closing_ && !pinned_) {
        finished_ = true;
        final_status = *closing_;
      } else {
        return;
      }
      busy_ = true;
    }
    if (!message) return Finish(final_status);
    written_ = BufferOf(*std::move(message));
    StartWrite(&written_);
  }

 private:
  // Has Tick() run `work` at `when`, unless the stream has finished by then. gRPC frees a call
  // after Finish(), so the stream is pinned while `work` runs, which makes Flush() put off
  // Finish().
  void RunLater(Time when, void (Stream::*work)()) {
    service_.Schedule(when, [weak = weak_from_this(), work] {
      const std::shared_ptr<Stream> stream = weak.lock();
      if (stream == nullptr || !stream->SetPinned(true)) return;
      (*stream.*work)();
      stream->SetPinned(false);
      stream->Flush();
    });
  }

  // Returns false if the stream has already finished.
  bool SetPinned(bool pinned) {
    const MutexLock lock(mutex_);
    pinned_ = pinned;
    return !finished_;
  }

  void Cancel() {
    service_.authenticator_.counters.Count(Refusal::kUnread);
    context_.TryCancel();  // This makes pending reads and writes fail.
  }

  void StopWriting() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    writable_ = false;
    unsent_.clear();
  }

  void ReadUnlessClosing() {
    {
      const MutexLock lock(mutex_);
      if (closing_) return;
    }
    StartRead(&read_);
  }

  void OnReadDone(bool ok) override {
    if (!ok) {
      service_.dispatcher_.OnBroken(id_);
      return;
    }
    const std::size_t bytes = read_.Length();
    v1::AttachRequest message;
    if (!grpc::SerializationTraits<v1::AttachRequest>::Deserialize(&read_, &message).ok()) {
      service_.dispatcher_.OnUnparsable(id_);
      return;
    }
    const Time now = std::chrono::steady_clock::now();
    const Time next_read = rate_limiter_.Charge(message, bytes, now);
    service_.dispatcher_.OnMessage(id_, std::move(message));
    if (next_read <= now) return ReadUnlessClosing();
    ++service_.authenticator_.counters.pauses;
    RunLater(next_read, &Stream::ReadUnlessClosing);
  }

  // The dispatcher is not told of a failed write. Reads will fail too and report the broken stream,
  // but may first deliver the client's goodbye.
  void OnWriteDone(bool ok) override {
    {
      const MutexLock lock(mutex_);
      busy_ = false;
      if (!ok) StopWriting();
    }
    Flush();
  }

  void OnDone() override { const std::shared_ptr<Stream> last = std::move(self_); }

  WorkerService& service_;
  grpc::CallbackServerContext& context_;
  std::shared_ptr<Stream> self_;
  StreamId id_ = 0;
  RateLimiter rate_limiter_;
  grpc::ByteBuffer read_;
  grpc::ByteBuffer written_;  // Only the thread that set `busy_` may change this.

  Mutex mutex_;
  std::list<EncodedResponse> unsent_ ABSL_GUARDED_BY(mutex_);
  std::size_t unsent_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  // The status with which to end the call once `unsent_` is empty.
  std::optional<grpc::Status> closing_ ABSL_GUARDED_BY(mutex_);
  // A write is in flight, or Finish() has been called. Either way no write may start.
  bool busy_ ABSL_GUARDED_BY(mutex_) = false;
  bool finished_ ABSL_GUARDED_BY(mutex_) = false;
  // Scheduled work is using the call, so Finish() must wait.
  bool pinned_ ABSL_GUARDED_BY(mutex_) = false;
  // False once messages are dropped, after a failed write or too many unsent ones.
  bool writable_ ABSL_GUARDED_BY(mutex_) = true;
};

Reactor* WorkerService::Attach(grpc::CallbackServerContext* context) {
  const grpc::Status admitted = authenticator_.CheckWorker(*context);
  if (!admitted.ok()) return new RefusedStream(admitted);
  return Stream::Start(*this, *context);
}

void WorkerService::Schedule(Time when, std::function<void()> work) {
  const MutexLock lock(mutex_);
  scheduled_.emplace(when, std::move(work));
}

void WorkerService::Tick() {
  std::vector<std::function<void()>> due;
  {
    const MutexLock lock(mutex_);
    const auto end = scheduled_.upper_bound(std::chrono::steady_clock::now());
    for (auto entry = scheduled_.begin(); entry != end; ++entry)
      due.push_back(std::move(entry->second));
    scheduled_.erase(scheduled_.begin(), end);
  }
  for (const std::function<void()>& work : due) work();
}

}  // namespace gradsync::server
