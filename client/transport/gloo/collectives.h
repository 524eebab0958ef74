// All-reduce, broadcast and all-gather, built from point-to-point messages over a Mesh.
//
// Gloo's own collectives are not used, because they cannot be interrupted, can sleep through a
// peer's death, and end the process if the members' sizes differ.
#ifndef GRADSYNC_CLIENT_TRANSPORT_GLOO_COLLECTIVES_H_
#define GRADSYNC_CLIENT_TRANSPORT_GLOO_COLLECTIVES_H_

#include <cstddef>
#include <vector>

#include "absl/status/status.h"
#include "client/transport/gloo/mesh.h"
#include "client/transport/transport.h"

namespace gradsync::internal {

// Runs `transfer` in place on the flat array `flat`, and blocks until this member has the result.
// `scratch` is working memory, which the caller keeps so that later calls can reuse it.
//
// On OK, this member has read every message that was addressed to it, and has handed every message
// that it sends to the kernel. So it can close its connections without resetting one that a slower
// peer still needs.
absl::Status RunCollective(Mesh& mesh, const Transfer& transfer, std::byte* flat,
                           std::vector<std::byte>& scratch);

}  // namespace gradsync::internal

#endif  // GRADSYNC_CLIENT_TRANSPORT_GLOO_COLLECTIVES_H_
