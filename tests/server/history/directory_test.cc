// Checks where jobs' own coordinators keep their history.

#include "server/history/directory.h"

#include <gtest/gtest.h>

#include <cstdlib>
#include <string>

namespace gradsync::server {
namespace {

std::string HistoryRootWith(const char* history, const char* state, const char* home) {
  setenv("GRADSYNC_HISTORY", history, 1);
  setenv("XDG_STATE_HOME", state, 1);
  setenv("HOME", home, 1);
  return LaunchHistoryRoot().value_or("none");
}

TEST(LaunchHistoryRootTest, SwitchIsNeverTakenForADirectory) {
  for (const char* on : {"", "on", "1", "True", " YES\r"}) {
    EXPECT_EQ(HistoryRootWith(on, "/state", "/home/me"), "/state/gradsync") << on;
  }
  for (const char* off : {"off", "OFF\r", "0", "false", "no"}) {
    EXPECT_EQ(HistoryRootWith(off, "/state", "/home/me"), "none") << off;
  }
  EXPECT_EQ(HistoryRootWith("./Off", "/state", "/home/me"), "./Off");
}

TEST(LaunchHistoryRootTest, FallsBackToTheHomeIfThereIsOne) {
  EXPECT_EQ(HistoryRootWith("", "relative", "/home/me"), "/home/me/.local/state/gradsync");
  EXPECT_EQ(HistoryRootWith("", "", ""), "none");
}

}  // namespace
}  // namespace gradsync::server
