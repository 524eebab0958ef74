#include "client/transport/transport.h"

#include "common/status_macros.h"

namespace gradsync::internal {

absl::Status Transport::Run(Slot& slot, const Transfer& transfer, const TransferTensors& tensors,
                            Stream stream) {
  GRADSYNC_RETURN_IF_ERROR(
      Start(slot, transfer, tensors.sources, tensors.pack_scale, {&stream, 1}));
  return Finish(slot, tensors.destinations, tensors.unpack_scale, stream);
}

}  // namespace gradsync::internal
