// One socket of the vote, with the bytes that wait to be written to it or to be parsed.
#ifndef GRADSYNC_CLIENT_VOTE_NET_CONNECTION_H_
#define GRADSYNC_CLIENT_VOTE_NET_CONNECTION_H_

#include <cstddef>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "client/vote/net/frames.h"
#include "client/vote/net/sockets.h"

namespace gradsync::internal {

// Never blocks. While it lives, an epoll set reports its descriptor when there is something to
// read, or when unsent bytes can be written. Not thread-safe.
class Connection {
 public:
  // The epoll set must outlive the connection.
  Connection(std::unique_ptr<Socket> socket, int epoll);
  ~Connection();
  Connection(const Connection&) = delete;
  Connection& operator=(const Connection&) = delete;

  [[nodiscard]] int descriptor() const { return socket_->descriptor(); }
  [[nodiscard]] bool has_unsent() const { return !unsent_.empty(); }

  // Queues `bytes`, and writes as much as the socket takes. After an error the bytes are dropped,
  // and Read() reports the end once it has returned all that the peer had sent.
  void Write(std::string_view bytes);

  // Writes unsent bytes, and reads what has come. Call it when the epoll set reports the socket.
  void Transfer();

  // Returns the next frame of those that Transfer() has read, if any. Fails with UNAVAILABLE at the
  // end of the connection, and as FrameReader::Next() does.
  absl::StatusOr<std::optional<v1::Frame>> Read(std::size_t max_bytes);

 private:
  std::unique_ptr<Socket> socket_;
  int epoll_;
  FrameReader reader_;
  std::string unsent_;
  bool watches_writing_ = false;
  absl::Status end_;  // Why nothing more can be read, once that is so.
  int write_error_ = 0;
};

}  // namespace gradsync::internal

#endif  // GRADSYNC_CLIENT_VOTE_NET_CONNECTION_H_
