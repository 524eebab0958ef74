// What one backward has produced so far for one parameter set. Pure state: no I/O and no clock.
#ifndef GRADSYNC_CLIENT_REDUCE_BACKWARD_STATE_H_
#define GRADSYNC_CLIENT_REDUCE_BACKWARD_STATE_H_

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "client/reduce/gradient.h"
#include "gradsync/v1/operation.pb.h"

namespace gradsync::internal {

// A rank's part in one parameter set's step.
enum class Role : std::uint8_t {
  kStep,    // The rank ran a synchronised backward, and contributes its gradients.
  kSkip,    // The rank contributes zeros, and receives the average.
  kFollow,  // The rank is out of data. It contributes zeros, and receives only the buffers.
};

// A gradient is *late* if it changed after its bucket had been launched. The verdict then has that
// bucket reduced again.
class BackwardState {
 public:
  // Forgets everything, and makes room for `parameter_count` gradients.
  void Reset(std::size_t parameter_count);

  [[nodiscard]] std::size_t size() const { return entries_.size(); }
  [[nodiscard]] const Gradient& gradient(std::size_t index) const {
    return entries_[index].gradient;
  }
  Gradient& gradient(std::size_t index) { return entries_[index].gradient; }

  [[nodiscard]] Role role() const { return role_; }
  void set_role(Role role) { role_ = role; }

  // Counts an arrival of the parameter's gradient. Returns true for the first in this backward.
  bool Arrive(std::size_t index);
  // The parameters that have arrived, in the order of their first arrivals.
  [[nodiscard]] std::span<const std::uint32_t> arrival_order() const { return arrival_order_; }

  // Notes a CUDA stream on which gradients were computed. Packing waits for all such streams.
  void AddProducer(Stream stream);
  [[nodiscard]] std::span<const Stream> producers() const { return producers_; }

  void MarkLate(std::size_t index) { entries_[index].late = true; }

  // The dense gradient that the rank contributes for a parameter. NoMemory() stands for zeros.
  [[nodiscard]] const GradientMemory& Contribution(std::size_t index) const;

  // The parameters in the bitmap `wanted` for which the rank holds no dense gradient.
  [[nodiscard]] std::vector<std::size_t> WithoutDenseGradient(std::string_view wanted) const;

  // A report with the fields that describe the gradients, and `skipped`.
  [[nodiscard]] v1::SetReport Report() const;

 private:
  struct Entry {
    Gradient gradient;
    int arrivals = 0;
    bool late = false;
  };

  std::vector<Entry> entries_;  // By the parameter's index.
  std::vector<std::uint32_t> arrival_order_;
  std::vector<Stream> producers_;
  Role role_ = Role::kStep;
};

}  // namespace gradsync::internal

#endif  // GRADSYNC_CLIENT_REDUCE_BACKWARD_STATE_H_
