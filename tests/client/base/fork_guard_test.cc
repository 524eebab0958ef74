// Tests of which sockets a forked child keeps.
#include <arpa/inet.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "client/base/fork_guard.h"
#include "gtest/gtest.h"

namespace gradsync::internal {
namespace {

// Holds both ends of a TCP connection over loopback.
class ForkGuardTest : public testing::Test {
 protected:
  void SetUp() override {
    const int listener = socket(AF_INET, SOCK_STREAM, 0);
    sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    auto* const generic = reinterpret_cast<sockaddr*>(&address);
    socklen_t size = sizeof(address);
    ASSERT_EQ(bind(listener, generic, size), 0);
    ASSERT_EQ(listen(listener, 1), 0);
    ASSERT_EQ(getsockname(listener, generic, &size), 0);
    port_ = ntohs(address.sin_port);
    client_ = socket(AF_INET, SOCK_STREAM, 0);
    ASSERT_EQ(connect(client_, generic, size), 0);
    server_ = accept(listener, nullptr, nullptr);
    close(listener);
  }

  void TearDown() override {
    close(client_);
    close(server_);
  }

  [[nodiscard]] ForkGuard GuardClient() const {
    return ForkGuard([this](const auto&, const auto& peer) { return PortOf(peer) == port_; });
  }

  static bool IsSocket(int descriptor) {
    struct stat status = {};
    return fstat(descriptor, &status) == 0 && S_ISSOCK(status.st_mode);
  }

  static bool IsSocketInChild(int descriptor) {
    const pid_t child = fork();
    if (child == 0) _exit(IsSocket(descriptor) ? 0 : 1);
    int status = -1;
    waitpid(child, &status, 0);
    return status == 0;
  }

  int port_ = 0;
  int client_ = -1;
  int server_ = -1;
};

TEST_F(ForkGuardTest, HidesOnlyAcceptedSocketsAndOnlyWhileItLives) {
  {
    const ForkGuard guard = GuardClient();
    EXPECT_FALSE(IsSocketInChild(client_));
    EXPECT_TRUE(IsSocketInChild(server_));
    EXPECT_TRUE(IsSocket(client_));
    EXPECT_EQ(fcntl(client_, F_GETFD), FD_CLOEXEC);
    EXPECT_EQ(fcntl(server_, F_GETFD), 0);
  }
  EXPECT_TRUE(IsSocketInChild(client_));
}

TEST_F(ForkGuardTest, LeavesAReusedDescriptorAlone) {
  const ForkGuard guard = GuardClient();
  ASSERT_EQ(dup2(server_, client_), client_);
  EXPECT_TRUE(IsSocketInChild(client_));
}

TEST(PortOfTest, ReadsIpv6AndIgnoresOtherFamilies) {
  sockaddr_storage address = {};
  reinterpret_cast<sockaddr_in6&>(address).sin6_port = htons(8080);
  address.ss_family = AF_INET6;
  EXPECT_EQ(PortOf(address), 8080);
  address.ss_family = AF_UNIX;
  EXPECT_EQ(PortOf(address), 0);
}

}  // namespace
}  // namespace gradsync::internal
