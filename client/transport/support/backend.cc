// The checks that every backend shares: of arguments, of earlier failures, and of forks.
#include "client/transport/support/backend.h"

#include <unistd.h>

#include <algorithm>
#include <limits>
#include <optional>
#include <tuple>
#include <utility>

#include "absl/strings/str_format.h"
#include "client/transport/support/flat_array.h"
#include "common/status_macros.h"

namespace gradsync::internal {
namespace {

// Longer timeouts are cut to this, so that adding one to the present time cannot overflow.
constexpr std::chrono::milliseconds kLongestTimeout = std::chrono::hours(24 * 365);

absl::Status CheckTransfer(const Transfer& transfer, int size) {
  const DType dtype = transfer.dtype;
  const std::string name(NameOf(dtype));
  if (transfer.kind != Transfer::Kind::kAllReduce) {
    if (dtype != DType::kUInt8) {
      return absl::InvalidArgumentError("broadcasts and all-gathers take uint8, not " + name);
    }
  } else if (SizeOf(dtype) == 0 || dtype == DType::kBool || dtype == DType::kInt16) {
    return absl::InvalidArgumentError(name + " cannot be reduced");
  } else if (IsComplex(dtype) && transfer.reduction != Reduction::kSum) {
    return absl::InvalidArgumentError(name + " has no minimum or maximum");
  }
  if (transfer.narrowed && dtype != DType::kFloat16 && dtype != DType::kBFloat16) {
    return absl::InvalidArgumentError("float32 cannot be narrowed to " + name);
  }
  if (transfer.count < 0 ||
      transfer.count > std::numeric_limits<std::int64_t>::max() / 2 / SizeOf(dtype) / size) {
    return absl::InvalidArgumentError(
        absl::StrFormat("a transfer cannot have %d elements", transfer.count));
  }
  if (transfer.kind == Transfer::Kind::kBroadcast && (transfer.root < 0 || transfer.root >= size)) {
    return absl::InvalidArgumentError(
        absl::StrFormat("the root %d is not among the %d members", transfer.root, size));
  }
  return absl::OkStatus();
}

// Whether `layout` is well formed and describes exactly `count` elements.
bool LayoutHasCount(const Layout& layout, std::int64_t count) {
  if (layout.dims < 0 || layout.dims > Layout::kMaxDims) return false;
  if (layout.dims == 0 || count == 0) return true;
  for (const std::int64_t size : std::span(layout.sizes, layout.dims)) {
    if (size <= 0 || count % size != 0) return false;
    count /= size;
  }
  return count == 1;
}

// Checks that `segments` are ascending, disjoint and within the first `limit` elements of the flat
// array, and that `dtype` can be multiplied by `scale`.
absl::Status CheckSegments(std::span<const Segment> segments, std::int64_t limit, DType dtype,
                           double scale) {
  if (scale != 1 && !IsDifferentiable(dtype)) {
    return absl::InvalidArgumentError(std::string(NameOf(dtype)) + " cannot be scaled");
  }
  std::int64_t end = 0;
  for (const Segment& segment : segments) {
    if (segment.count == 0) continue;
    if (segment.offset < end || segment.count < 0 || segment.count > limit - segment.offset) {
      return absl::InvalidArgumentError(
          absl::StrFormat("a segment of %d elements at %d is outside the free range [%d, %d)",
                          segment.count, segment.offset, end, limit));
    }
    if (segment.data != nullptr && !LayoutHasCount(segment.layout, segment.count)) {
      return absl::InvalidArgumentError(
          absl::StrFormat("a segment's layout does not have its %d elements", segment.count));
    }
    end = segment.offset + segment.count;
  }
  return absl::OkStatus();
}

// Owns an object, but leaks the object in a forked child, where its destructor is not safe to run.
// The child lacks our threads, may have inherited locks in any state, and shares the parent's epoll
// sets, which Gloo's destructors edit.
template <typename T>
class ParentOwned {
 public:
  explicit ParentOwned(std::unique_ptr<T> object) : object_(std::move(object)) {}
  ~ParentOwned() {
    if (!usable()) std::ignore = object_.release();
  }

  [[nodiscard]] bool usable() const { return getpid() == owner_; }
  T& operator*() const { return *object_; }
  T* operator->() const { return object_.get(); }

 private:
  std::unique_ptr<T> object_;
  pid_t owner_ = getpid();
};

absl::Status InForkedChild() {
  return absl::FailedPreconditionError("a transport cannot be used in a forked child");
}

struct CheckedSlot final : Slot {
  CheckedSlot(const Transport* transport, std::unique_ptr<Slot> slot)
      : owner(transport), backend(std::move(slot)) {}

  [[nodiscard]] std::optional<Clock::time_point> ArrivedAt() const override {
    return started.has_value() ? backend->ArrivedAt() : std::nullopt;
  }

  void Borrow(FlatMemory memory) override {
    if (backend.usable()) backend->Borrow(std::move(memory));
  }

  absl::Status Reserve(const Transfer& transfer) override {
    return backend.usable() ? backend->Reserve(transfer) : InForkedChild();
  }

  const Transport* owner;
  ParentOwned<Slot> backend;
  // The transfer whose result Finish() would unpack. Absent before Start(), and after Run().
  std::optional<Transfer> started;
};

// Wraps a backend, and passes on only the calls that meet the assumptions listed in backend.h.
class CheckedTransport final : public Transport {
 public:
  CheckedTransport(int size, std::shared_ptr<Monitor> monitor, std::unique_ptr<Transport> backend)
      : size_(size), monitor_(std::move(monitor)), backend_(std::move(backend)) {}

  std::unique_ptr<Slot> NewSlot() override {
    return std::make_unique<CheckedSlot>(this, backend_.usable() ? backend_->NewSlot() : nullptr);
  }

  absl::StatusOr<NonFiniteFlags> NewNonFiniteFlags(std::size_t count) override {
    if (!backend_.usable()) return InForkedChild();
    return backend_->NewNonFiniteFlags(std::max<std::size_t>(count, 1));
  }

  absl::Status Start(Slot& slot, const Transfer& transfer, std::span<const Segment> sources,
                     double scale, std::span<const Stream> producers) override {
    return Call(slot, [&](CheckedSlot& checked) {
      GRADSYNC_RETURN_IF_ERROR(CheckTransfer(transfer, size_));
      GRADSYNC_RETURN_IF_ERROR(CheckSegments(sources, transfer.count, transfer.dtype, scale));
      checked.started = transfer;
      return backend_->Start(*checked.backend, transfer, sources, scale, producers);
    });
  }

  absl::Status Finish(Slot& slot, std::span<const Segment> destinations, double scale,
                      Stream consumer) override {
    return Call(slot, [&](CheckedSlot& checked) {
      if (!checked.started.has_value()) {
        return absl::FailedPreconditionError("the slot was never started");
      }
      GRADSYNC_RETURN_IF_ERROR(CheckSegments(destinations, ResultCount(*checked.started, size_),
                                             checked.started->dtype, scale));
      return backend_->Finish(*checked.backend, destinations, scale, consumer);
    });
  }

  absl::Status Run(Slot& slot, const Transfer& transfer, const TransferTensors& tensors,
                   Stream stream) override {
    return Call(slot, [&](CheckedSlot& checked) {
      GRADSYNC_RETURN_IF_ERROR(CheckTransfer(transfer, size_));
      GRADSYNC_RETURN_IF_ERROR(
          CheckSegments(tensors.sources, transfer.count, transfer.dtype, tensors.pack_scale));
      GRADSYNC_RETURN_IF_ERROR(CheckSegments(tensors.destinations, ResultCount(transfer, size_),
                                             transfer.dtype, tensors.unpack_scale));
      checked.started.reset();
      return backend_->Run(*checked.backend, transfer, tensors, stream);
    });
  }

  absl::Status Confirm() override {
    if (!backend_.usable()) return InForkedChild();
    GRADSYNC_RETURN_IF_ERROR(monitor_->status());
    return backend_->Confirm();
  }

  [[nodiscard]] Route route() const override { return backend_->route(); }

  void Abort(absl::Status cause) override {
    if (backend_.usable()) backend_->Abort(monitor_->Abort(std::move(cause)));
  }

 private:
  // Runs `call` unless the transport has already failed. An error from `call` becomes the
  // transport's final failure, and aborts the backend.
  absl::Status Call(Slot& slot, absl::FunctionRef<absl::Status(CheckedSlot&)> call) {
    if (!backend_.usable()) return InForkedChild();
    GRADSYNC_RETURN_IF_ERROR(monitor_->status());
    auto& checked = static_cast<CheckedSlot&>(slot);
    absl::Status status = checked.owner == this
                              ? call(checked)
                              : absl::InvalidArgumentError("the slot is another transport's");
    if (status.ok()) return status;
    status = monitor_->Fail(std::move(status));
    backend_->Abort(status);
    return status;
  }

  const int size_;
  // A forked child does not destroy the monitor, because the leaked backend also owns a share.
  const std::shared_ptr<Monitor> monitor_;
  ParentOwned<Transport> backend_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Transport>> ConnectBackend(TransportOptions options,
                                                          const BackendConnector& connect) {
  if (options.member < 0 || options.member >= options.size) {
    return absl::InvalidArgumentError(
        absl::StrFormat("member %d is not in a group of %d", options.member, options.size));
  }
  if (options.size > 1 && !options.exchange) {
    return absl::InvalidArgumentError("a group of several members needs `exchange`");
  }
  if (options.timeout.count() <= 0) {
    return absl::InvalidArgumentError("the transport's timeout must be positive");
  }
  options.timeout = std::min(options.timeout, kLongestTimeout);
  auto monitor = std::make_shared<Monitor>(options);
  GRADSYNC_ASSIGN_OR_RETURN(std::unique_ptr<Transport> backend, connect(options, monitor));
  return std::make_unique<CheckedTransport>(options.size, std::move(monitor), std::move(backend));
}

absl::StatusOr<std::vector<std::string>> Exchange(const TransportOptions& options, Monitor& monitor,
                                                  std::string value) {
  if (options.size == 1) return std::vector<std::string>{std::move(value)};
  absl::StatusOr<std::vector<std::string>> values = options.exchange(std::move(value));
  if (!values.ok()) return monitor.Abort(values.status());
  if (values->empty()) values->resize(options.size);
  if (std::cmp_not_equal(values->size(), options.size)) {
    return monitor.Abort(absl::InternalError(absl::StrFormat(
        "the exchange gave %d values for %d members", values->size(), options.size)));
  }
  return values;
}

NonFiniteFlags NewHostFlags(std::size_t count) {
  const auto words = std::make_shared<std::vector<std::uint32_t>>(count);
  return {words, words->data()};
}

}  // namespace gradsync::internal
