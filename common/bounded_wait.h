// Bounds the wait for work that can block for ever, such as any call on a hung network file system.
#ifndef GRADSYNC_COMMON_BOUNDED_WAIT_H_
#define GRADSYNC_COMMON_BOUNDED_WAIT_H_

#include <chrono>
#include <future>
#include <thread>
#include <type_traits>
#include <utility>

namespace gradsync {

// Runs `work` on a detached thread, and returns the future of its result. Unlike the future of
// std::async, this future can be dropped while the work is still blocked. `work` may outlive its
// caller, so it must own everything that it uses.
template <typename Work>
std::future<std::invoke_result_t<Work>> RunDetached(Work work) {
  std::packaged_task<std::invoke_result_t<Work>()> task(std::move(work));
  auto result = task.get_future();
  std::thread(std::move(task)).detach();
  return result;
}

// How long a job or a daemon waits for a file that training does not need.
inline constexpr std::chrono::seconds kLongestWaitForDisk{1};

template <typename Result>
bool IsReadyWithin(const std::future<Result>& result, std::chrono::milliseconds limit) {
  return result.wait_for(limit) == std::future_status::ready;
}

}  // namespace gradsync

#endif  // GRADSYNC_COMMON_BOUNDED_WAIT_H_
