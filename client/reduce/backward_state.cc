#include "client/reduce/backward_state.h"

#include <algorithm>

#include "common/bitmap.h"

namespace gradsync::internal {

void BackwardState::Reset(std::size_t parameter_count) {
  entries_.assign(parameter_count, Entry{});
  arrival_order_.clear();
  producers_.clear();
  role_ = Role::kStep;
}

bool BackwardState::Arrive(std::size_t index) {
  if (++entries_[index].arrivals > 1) return false;
  arrival_order_.push_back(index);
  return true;
}

void BackwardState::AddProducer(Stream stream) {
  if (std::ranges::find(producers_, stream) == producers_.end()) producers_.push_back(stream);
}

const GradientMemory& BackwardState::Contribution(std::size_t index) const {
  const Gradient& own = gradient(index);
  return role_ == Role::kStep && own.form == Gradient::Form::kDense ? own.memory : NoMemory();
}

std::vector<std::size_t> BackwardState::WithoutDenseGradient(std::string_view wanted) const {
  std::vector<std::size_t> indices;
  for (std::size_t index = 0; index < size(); ++index) {
    if (TestBit(wanted, index) && gradient(index).form != Gradient::Form::kDense) {
      indices.push_back(index);
    }
  }
  return indices;
}

v1::SetReport BackwardState::Report() const {
  const bool contributes = role_ == Role::kStep;
  v1::SetReport report;
  report.set_skipped(role_ == Role::kSkip);
  for (std::size_t index = 0; index < size(); ++index) {
    const auto& [own, arrivals, late] = entries_[index];
    if (own.used) SetBit(*report.mutable_used(), index);
    if (own.frozen) SetBit(*report.mutable_frozen(), index);
    if (arrivals > 1) SetBit(*report.mutable_repeated(), index);
    if (late) SetBit(*report.mutable_late(), index);
    if (own.form == Gradient::Form::kDense && contributes) SetBit(*report.mutable_dense(), index);
    if (own.form == Gradient::Form::kRows) {
      v1::SparseGradient& sparse = *report.add_sparse();
      sparse.set_parameter(index);
      sparse.set_sparse_dims(own.rows.sparse_dims);
      sparse.set_rows(contributes ? own.rows.count : 0);
    }
  }
  return report;
}

}  // namespace gradsync::internal
