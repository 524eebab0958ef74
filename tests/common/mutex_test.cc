// Tests of the annotated mutex and its condition variable.
#include "common/mutex.h"

#include <gtest/gtest.h>

#include <chrono>
#include <thread>

namespace gradsync {
namespace {

class MutexTest : public testing::Test {
 protected:
  void Set() {
    const MutexLock lock(mutex_);
    is_set_ = true;
    changed_.NotifyAll();
  }

  bool WaitUntilSet(std::chrono::milliseconds limit) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return changed_.WaitFor(mutex_, limit, [&] {
      mutex_.AssumeHeld();
      return is_set_;
    });
  }

  Mutex mutex_;
  ConditionVariable changed_;
  bool is_set_ ABSL_GUARDED_BY(mutex_) = false;
};

TEST_F(MutexTest, WaitForEndsAtItsLimitOrWhenAnotherThreadMakesTheConditionTrue) {
  std::jthread setter;
  const MutexLock lock(mutex_);
  EXPECT_FALSE(WaitUntilSet(std::chrono::milliseconds(1)));
  setter = std::jthread([this] { Set(); });
  EXPECT_TRUE(WaitUntilSet(std::chrono::minutes(1)));
  EXPECT_TRUE(WaitUntilSet(std::chrono::milliseconds(0)));
}

TEST_F(MutexTest, MutexUnlockLetsAnotherThreadIn) {
  const MutexLock lock(mutex_);
  {
    const MutexUnlock unlock(mutex_);
    std::thread([this] { Set(); }).join();
  }
  EXPECT_TRUE(is_set_);
}

}  // namespace
}  // namespace gradsync
