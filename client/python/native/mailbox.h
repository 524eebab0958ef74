// Carries findings and requests for a stack from the coordinator client's threads to Python.
//
// Two Python threads serve the mailbox: one runs the script's `on_finding` callbacks, and the other
// reads stacks. They are separate so that a slow callback never delays a stack.
#ifndef GRADSYNC_CLIENT_PYTHON_NATIVE_MAILBOX_H_
#define GRADSYNC_CLIENT_PYTHON_NATIVE_MAILBOX_H_

#include <csignal>
#include <deque>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "common/mutex.h"
#include "gradsync/finding.h"
#include "gradsync/v1/worker.pb.h"

namespace gradsync::internal {

// Thread-safe. No method acquires the GIL, so the coordinator client's threads never wait for it.
class PythonMailbox {
 public:
  // The caller has registered faulthandler to write every thread's stack to the descriptor `file`
  // when `signal` is raised, and keeps `file` open. Source files under `library_prefixes` are not
  // shown as the user's code.
  PythonMailbox(int signal, int file, std::vector<std::string> library_prefixes);
  // For a launcher, which gets findings and is never asked for its stack.
  PythonMailbox() : signal_(0), file_(-1) {}

  // Called by the coordinator client.

  // Queues `finding` for NextFinding().
  void Post(const Finding& finding);

  // Returns this rank's Python stack, in under a second. Only one call may run at a time.
  //
  // Frames can be read safely only while no thread runs Python, so this asks the stack thread to
  // dump them under the GIL. If that thread does not get the GIL in time, native code is taken to
  // be keeping the GIL, which also keeps the frames still, and they are dumped from here. That code
  // could return at any moment, so the risk is not taken for a request that is only a sample: the
  // result is then empty.
  std::optional<v1::Stack> Stack(const v1::StackRequest& request);

  // Called by the Python thread that runs callbacks.

  // Waits for a finding. Returns nothing once the mailbox is closed and all findings are taken.
  std::optional<Finding> NextFinding();

  // Called by the Python thread that reads stacks, in this order for each request.

  // Waits for a call of Stack(). Returns false once the mailbox is closed.
  bool AwaitStackRequest();
  // Dumps this process's stacks. The caller must hold the GIL. Returns whether the request also
  // wants the stacks of a DataLoader's workers.
  bool DumpStack();
  // Completes the request. `in_data_loader` says whether the training thread waits for a batch, and
  // `workers` has the pid and faulthandler's dump of some of that DataLoader's workers.
  void Answer(bool in_data_loader, std::vector<std::pair<int, std::string>> workers);

  // Wakes both Python threads, so that they can exit.
  void Close();

 private:
  // A call of Stack(), and what the stack thread has supplied for it so far.
  struct Request {
    bool sample = false;
    std::optional<std::string> dump;
    bool answered = false;
    bool in_data_loader = false;
    std::vector<std::pair<int, std::string>> workers;
  };

  // Has the stack thread fill in a request, and returns as much as was done in time.
  Request Serve(bool sample);

  // Returns faulthandler's dump of all threads, or an empty string if it cannot be had. The lock
  // keeps two dumps from writing to `file_` at once.
  [[nodiscard]] std::string Dump() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const int signal_;
  const int file_;
  const std::vector<std::string> library_prefixes_;
  struct sigaction faulthandler_action_ = {};  // Set only by the constructor.

  Mutex mutex_;
  ConditionVariable changed_;
  std::deque<Finding> findings_ ABSL_GUARDED_BY(mutex_);
  std::optional<Request> request_ ABSL_GUARDED_BY(mutex_);  // Present while Serve() runs.
  bool closed_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace gradsync::internal

#endif  // GRADSYNC_CLIENT_PYTHON_NATIVE_MAILBOX_H_
