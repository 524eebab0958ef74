#include "client/transport/transport.h"

#include "common/status_macros.h"

namespace gradsync::internal {

absl::Status Transport::Run(Slot& slot, const Transfer& transfer, const TransferTensors& ends,
                            Stream stream) {
  GRADSYNC_RETURN_IF_ERROR(Start(slot, transfer, ends.sources, ends.pack_scale, {&stream, 1}));
  return Finish(slot, ends.destinations, ends.unpack_scale, stream);
}

}  // namespace gradsync::internal
