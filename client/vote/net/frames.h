// Splits the bytes of a connection into `Frame`s; see vote.proto.
#ifndef GRADSYNC_CLIENT_VOTE_NET_FRAMES_H_
#define GRADSYNC_CLIENT_VOTE_NET_FRAMES_H_

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "gradsync/v1/vote.pb.h"

namespace gradsync::internal {

// Returns `frame` as it is written to a connection.
std::string EncodeFrame(const v1::Frame& frame);

class FrameReader {
 public:
  void Append(std::string_view bytes);

  // Returns the next frame, or nothing if not all its bytes have come. Fails with INVALID_ARGUMENT
  // if the frame is longer than `max_bytes` or does not parse.
  absl::StatusOr<std::optional<v1::Frame>> Next(std::size_t max_bytes);

 private:
  std::string bytes_;
  std::size_t taken_ = 0;  // How many of `bytes_` belong to frames that have been returned.
};

}  // namespace gradsync::internal

#endif  // GRADSYNC_CLIENT_VOTE_NET_FRAMES_H_
