// Sparse gradients. Ranks hold different rows, so each gets all ranks' rows and adds them up
// itself.
#ifndef GRADSYNC_CLIENT_REDUCE_SPARSE_H_
#define GRADSYNC_CLIENT_REDUCE_SPARSE_H_

#include "absl/status/status.h"
#include "client/reduce/gradient.h"
#include "client/reduce/group_transport.h"
#include "gradsync/v1/operation.pb.h"

namespace gradsync::internal {

// An all-gather of one parameter's rows, which every member must call. The sources in `rows` are
// read only if `exchange` says that this member has rows.
absl::Status GatherRows(GroupTransport& transport, const v1::TensorSpec& parameter,
                        const v1::SparseExchange& exchange, int member, const SparseRows& rows,
                        Stream stream);

}  // namespace gradsync::internal

#endif  // GRADSYNC_CLIENT_REDUCE_SPARSE_H_
