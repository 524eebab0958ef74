// Checks the parsing of HOST:PORT.

#include "server/os/address.h"

#include <gtest/gtest.h>

namespace gradsync::server {
namespace {

TEST(AddressTest, HostAndPortSurviveARoundTrip) {
  for (const char* text : {"127.0.0.1:0", "head-node.local:65535", "[::]:80", "[fe80::1%lo]:80"}) {
    EXPECT_EQ(ParseAddress(text).value().ToString(), text);
  }
}

TEST(AddressTest, AnythingElseIsRefused) {
  for (const char* text : {"", "host", ":80", "host:", "host:-1", "host:65536", "::1:80", "[]:80",
                           "unix:/x", "dns:///host:80"}) {
    EXPECT_TRUE(absl::IsInvalidArgument(ParseAddress(text).status())) << text;
  }
}

}  // namespace
}  // namespace gradsync::server
