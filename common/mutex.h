// A mutex and a condition variable that Clang's thread-safety analysis understands.
//
// Mark each field that a mutex protects with ABSL_GUARDED_BY, and each function that needs the
// mutex held with ABSL_EXCLUSIVE_LOCKS_REQUIRED. `scripts/lint` checks both. These classes wrap
// the standard library's because TSan cannot see into the absl::Mutex of a prebuilt Abseil.
#ifndef GRADSYNC_COMMON_MUTEX_H_
#define GRADSYNC_COMMON_MUTEX_H_

#include <chrono>
#include <condition_variable>
#include <mutex>

#include "absl/base/thread_annotations.h"

// With ABSL_UNLOCK_FUNCTION on a constructor, Clang does not see that the destructor locks again.
#ifdef __clang__
#define GRADSYNC_RELEASES(mutex) __attribute__((release_capability(mutex)))
#else
#define GRADSYNC_RELEASES(mutex)
#endif

namespace gradsync {

class ABSL_LOCKABLE Mutex {
 public:
  void Lock() ABSL_EXCLUSIVE_LOCK_FUNCTION() { mutex_.lock(); }
  void Unlock() ABSL_UNLOCK_FUNCTION() { mutex_.unlock(); }

  // Tells the analysis that the caller holds the mutex. A lambda needs this, because the analysis
  // does not carry locks into one. Nothing is checked at run time.
  void AssumeHeld() const ABSL_ASSERT_EXCLUSIVE_LOCK() {}

 private:
  friend class ConditionVariable;
  std::mutex mutex_;
};

// Holds a mutex until the end of the scope.
class ABSL_SCOPED_LOCKABLE MutexLock {
 public:
  explicit MutexLock(Mutex& mutex) ABSL_EXCLUSIVE_LOCK_FUNCTION(mutex) : mutex_(mutex) {
    mutex_.Lock();
  }
  MutexLock(const MutexLock&) = delete;
  MutexLock& operator=(const MutexLock&) = delete;
  ~MutexLock() ABSL_UNLOCK_FUNCTION() { mutex_.Unlock(); }

 private:
  Mutex& mutex_;
};

// The inverse of MutexLock: releases a mutex that the caller holds, until the end of the scope.
class ABSL_SCOPED_LOCKABLE MutexUnlock {
 public:
  explicit MutexUnlock(Mutex& mutex) GRADSYNC_RELEASES(mutex) : mutex_(mutex) { mutex_.Unlock(); }
  MutexUnlock(const MutexUnlock&) = delete;
  MutexUnlock& operator=(const MutexUnlock&) = delete;
  // On a scoped class, this annotation means "undoes what the constructor did".
  ~MutexUnlock() ABSL_UNLOCK_FUNCTION() { mutex_.Lock(); }

 private:
  Mutex& mutex_;
};

// Each wait releases the mutex while it sleeps. Wait() and WaitUntil() may return with no
// notification, so call them in a loop that tests the condition.
class ConditionVariable {
 public:
  void Wait(Mutex& mutex) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) {
    std::unique_lock lock(mutex.mutex_, std::adopt_lock);
    variable_.wait(lock);
    lock.release();
  }

  // Returns false once `deadline` has passed.
  bool WaitUntil(Mutex& mutex, std::chrono::steady_clock::time_point deadline)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) {
    std::unique_lock lock(mutex.mutex_, std::adopt_lock);
    const bool in_time = variable_.wait_until(lock, deadline) == std::cv_status::no_timeout;
    lock.release();
    return in_time;
  }

  // Waits until `condition()` is true or `limit` has passed, and returns the condition's last
  // value. `condition` runs with the mutex held.
  template <typename Condition>
  bool WaitFor(Mutex& mutex, std::chrono::steady_clock::duration limit, const Condition& condition)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) {
    const auto deadline = std::chrono::steady_clock::now() + limit;
    while (!condition()) {
      if (!WaitUntil(mutex, deadline)) return condition();
    }
    return true;
  }

  void NotifyOne() { variable_.notify_one(); }
  void NotifyAll() { variable_.notify_all(); }

 private:
  std::condition_variable variable_;
};

}  // namespace gradsync

#endif  // GRADSYNC_COMMON_MUTEX_H_
