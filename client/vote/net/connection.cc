#include "client/vote/net/connection.h"

#include <sys/epoll.h>
#include <sys/socket.h>

#include <array>
#include <cerrno>
#include <system_error>
#include <utility>

#include "common/status_macros.h"

namespace gradsync::internal {

Connection::Connection(std::unique_ptr<Socket> socket, int epoll)
    : socket_(std::move(socket)), epoll_(epoll) {
  epoll_event event = {.events = EPOLLIN, .data = {.fd = descriptor()}};
  epoll_ctl(epoll_, EPOLL_CTL_ADD, descriptor(), &event);
}

Connection::~Connection() { epoll_ctl(epoll_, EPOLL_CTL_DEL, descriptor(), nullptr); }

void Connection::Write(std::string_view bytes) {
  if (write_error_ != 0) return;
  unsent_.append(bytes);
  // While the socket is full, only Transfer() tries again.
  if (unsent_.empty() || (watches_writing_ && !bytes.empty())) return;
  const ssize_t sent = send(descriptor(), unsent_.data(), unsent_.size(), MSG_NOSIGNAL);
  if (sent >= 0) {
    unsent_.erase(0, sent);
  } else if (errno != EAGAIN && errno != EINTR) {
    write_error_ = errno;
    unsent_.clear();
  }
  if (std::exchange(watches_writing_, has_unsent()) == has_unsent()) return;
  epoll_event event = {.events = EPOLLIN | (has_unsent() ? EPOLLOUT : 0U),
                       .data = {.fd = descriptor()}};
  epoll_ctl(epoll_, EPOLL_CTL_MOD, descriptor(), &event);
}

void Connection::Transfer() {
  Write({});
  constexpr std::size_t kBytesAtOnce = 64U << 10U;
  std::array<char, kBytesAtOnce> bytes;  // NOLINT(cppcoreguidelines-pro-type-member-init)
  const ssize_t count = recv(descriptor(), bytes.data(), bytes.size(), 0);
  if (count > 0) return reader_.Append({bytes.data(), static_cast<std::size_t>(count)});
  if (count < 0 && (errno == EAGAIN || errno == EINTR) && write_error_ == 0) return;
  const int error = write_error_ != 0 || count == 0 ? write_error_ : errno;
  end_ = absl::UnavailableError(error == 0 ? "the connection was closed"
                                           : std::generic_category().message(error));
}

absl::StatusOr<std::optional<v1::Frame>> Connection::Read(std::size_t max_bytes) {
  GRADSYNC_ASSIGN_OR_RETURN(std::optional<v1::Frame> frame, reader_.Next(max_bytes));
  if (!frame) GRADSYNC_RETURN_IF_ERROR(end_);
  return frame;
}

}  // namespace gradsync::internal
