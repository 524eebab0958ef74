// Hands a link's findings to one Python thread, and its requests for a stack to another, so that a
// slow callback for a finding never keeps a stack from being read under the GIL.
#ifndef GRADSYNC_CLIENT_PYTHON_NATIVE_MAILBOX_H_
#define GRADSYNC_CLIENT_PYTHON_NATIVE_MAILBOX_H_

#include <condition_variable>
#include <csignal>
#include <deque>
#include <mutex>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "gradsync/finding.h"
#include "gradsync/v1/worker.pb.h"

namespace gradsync::internal {

// Thread-safe. Nothing here takes the GIL.
class PythonMailbox {
 public:
  // Raising `signal` makes faulthandler write every thread's stack to `file`.
  PythonMailbox(int signal, int file, std::vector<std::string> library_prefixes);

  // For the link's threads.
  void Post(const Finding& finding);
  // Frames can be read safely only while no thread runs Python. So this has the Python thread read
  // them under the GIL. If native code keeps the GIL, and thereby holds the frames still, they are
  // read without it, but not for a mere sample, because that code may return at any moment.
  std::optional<v1::Stack> Stack(const v1::StackRequest& request);

  // For the thread that runs callbacks. Blocks, and returns nothing once closed and drained.
  std::optional<Finding> NextFinding();

  // For the thread that reads stacks, in this order. AwaitStackRequest() blocks, and returns false
  // once closed. DumpStack() needs the GIL, and returns whether the loader's workers are wanted
  // too.
  bool AwaitStackRequest();
  bool DumpStack();
  // `workers` has the pid and faulthandler's dump of some of the workers of the loader.
  void Answer(bool in_data_loader, std::vector<std::pair<int, std::string>> workers);

  void Close();

 private:
  [[nodiscard]] std::string Dump() const;

  const int signal_;
  const int file_;
  const std::vector<std::string> library_prefixes_;
  struct sigaction handler_ = {};

  mutable std::mutex mutex_;  // Guards all below, and `file_`.
  std::condition_variable changed_;
  std::deque<Finding> findings_;
  // The request that is being served.
  struct Request {
    bool sample = false;
    std::optional<std::string> dump;
    bool answered = false;
    bool in_data_loader = false;
    std::vector<std::pair<int, std::string>> workers;
  };
  std::optional<Request> request_;
  bool closed_ = false;
};

}  // namespace gradsync::internal

#endif  // GRADSYNC_CLIENT_PYTHON_NATIVE_MAILBOX_H_
