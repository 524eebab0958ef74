// Checks the deadline for unauthenticated connections, on a fake clock.

#include "server/service/pending_connections.h"

#include <gtest/gtest.h>
#include <sys/socket.h>

#include <array>
#include <chrono>

#include "common/descriptor.h"
#include "server/core/base/limits.h"

namespace gradsync::server {
namespace {

TEST(PendingConnectionsTest, ASilentConnectionIsClosedAtItsDeadline) {
  std::array<int, 2> ends = {};
  ASSERT_EQ(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends.data()), 0);
  const Descriptor ours(ends[0]);
  const Descriptor theirs(ends[1]);
  Counters counters;
  PendingConnections pending_connections(8, counters);
  pending_connections.Add(ours.get(), Time());
  char byte = 0;
  pending_connections.Expire(Time() + kHelloDeadline - std::chrono::milliseconds(1));
  EXPECT_EQ(recv(theirs.get(), &byte, 1, 0), -1);
  pending_connections.Expire(Time() + kHelloDeadline);
  EXPECT_EQ(recv(theirs.get(), &byte, 1, 0), 0);
}

}  // namespace
}  // namespace gradsync::server
