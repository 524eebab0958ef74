// Sparse gradients, which are gathered rather than reduced.
#ifndef GRADSYNC_CLIENT_REDUCE_SPARSE_H_
#define GRADSYNC_CLIENT_REDUCE_SPARSE_H_

#include <cstdint>

#include "absl/status/status.h"
#include "client/reduce/group_transport.h"
#include "gradsync/v1/operation.pb.h"

namespace gradsync::internal {

// Row-major arrays: int64 coordinates as [rows, sparse_dims], and values as [rows, ...].
struct SparseRows {
  std::int64_t count = 0;
  int sparse_dims = 0;
  void* coordinates = nullptr;
  void* values = nullptr;
  // Receive all members' rows, in member order and unscaled. Null discards them.
  void* gathered_coordinates = nullptr;
  void* gathered_values = nullptr;
};

// Every member calls it. `rows` is read only if `exchange` says that this member has any.
absl::Status GatherRows(GroupTransport& wire, const v1::TensorSpec& parameter,
                        const v1::SparseExchange& exchange, int member, const SparseRows& rows,
                        Stream stream);

}  // namespace gradsync::internal

#endif  // GRADSYNC_CLIENT_REDUCE_SPARSE_H_
