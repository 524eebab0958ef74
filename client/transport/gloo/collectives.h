// The collectives, as messages over a Mesh.
//
// Gloo's own cannot be interrupted, can sleep through a peer's death, and end the process if the
// members' sizes differ.
#ifndef GRADSYNC_CLIENT_TRANSPORT_GLOO_COLLECTIVES_H_
#define GRADSYNC_CLIENT_TRANSPORT_GLOO_COLLECTIVES_H_

#include <cstddef>
#include <vector>

#include "absl/status/status.h"
#include "client/transport/gloo/mesh.h"
#include "client/transport/transport.h"

namespace gradsync::internal {

// Runs `transfer` in place on its flat array. `scratch` is working memory, kept for reuse.
//
// On OK, every message between this member and a peer has been read here or is in the kernel's
// hands. So closing the connections then resets none that a peer still needs.
absl::Status RunCollective(Mesh& mesh, const Transfer& transfer, std::byte* flat,
                           std::vector<std::byte>& scratch);

}  // namespace gradsync::internal

#endif  // GRADSYNC_CLIENT_TRANSPORT_GLOO_COLLECTIVES_H_
