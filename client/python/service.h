// Hands a link's findings, and its requests for a stack, to a Python thread.
#ifndef GRADSYNC_CLIENT_PYTHON_SERVICE_H_
#define GRADSYNC_CLIENT_PYTHON_SERVICE_H_

#include <condition_variable>
#include <csignal>
#include <deque>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "gradsync/finding.h"

namespace gradsync::internal {

// Thread-safe. Nothing here takes the GIL.
class Service {
 public:
  // Raising `signal` makes faulthandler write every thread's stack to `file`.
  Service(int signal, int file, std::vector<std::string> library_prefixes);

  // For the link's threads.
  void Post(const Finding& finding);
  // Frames can be read safely only while no thread runs Python. So this has the Python thread read
  // them under the GIL, unless native code keeps the GIL, and thereby holds the frames still.
  std::string Stack();

  // For the Python thread. Await() blocks until there is something to do; Take() needs the GIL. It
  // serves a request for a stack, and returns the next finding, if any.
  void Await();
  std::optional<Finding> Take();

  // Await() no longer blocks.
  void Close();
  [[nodiscard]] bool done() const;

 private:
  [[nodiscard]] std::string Dump() const;

  const int signal_;
  const int file_;
  const std::vector<std::string> library_prefixes_;
  struct sigaction handler_ = {};

  mutable std::mutex mutex_;  // Guards all below, and `file_`.
  std::condition_variable changed_;
  std::deque<Finding> findings_;
  bool stack_wanted_ = false;
  std::string dump_;
  bool closed_ = false;
};

}  // namespace gradsync::internal

#endif  // GRADSYNC_CLIENT_PYTHON_SERVICE_H_
