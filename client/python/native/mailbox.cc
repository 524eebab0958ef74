#include "client/python/native/mailbox.h"

#include <pthread.h>
#include <unistd.h>

#include <chrono>
#include <cstddef>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "client/python/native/stack_text.h"

namespace gradsync::internal {
namespace {

// How long a request waits for the stack thread to get the GIL.
constexpr std::chrono::milliseconds kGilTimeout{300};
// How much longer it waits for the stacks of a DataLoader's workers.
constexpr std::chrono::milliseconds kWorkerStacksTimeout{400};
constexpr std::size_t kMaxDumpBytes = 1U << 20U;

}  // namespace

PythonMailbox::PythonMailbox(int signal, int file, std::vector<std::string> library_prefixes)
    : signal_(signal), file_(file), library_prefixes_(std::move(library_prefixes)) {
  sigaction(signal_, nullptr, &faulthandler_action_);
}

void PythonMailbox::Post(const Finding& finding) {
  const MutexLock lock(mutex_);
  findings_.push_back(finding);
  changed_.NotifyAll();
}

PythonMailbox::Request PythonMailbox::Serve(bool sample) {
  const MutexLock lock(mutex_);
  Request& request = request_.emplace(Request{.sample = sample});
  changed_.NotifyAll();
  auto deadline = std::chrono::steady_clock::now() + kGilTimeout;
  while (!request.dump && changed_.WaitUntil(mutex_, deadline)) {
  }
  if (request.dump) {
    deadline = std::chrono::steady_clock::now() + kWorkerStacksTimeout;
    while (!request.answered && changed_.WaitUntil(mutex_, deadline)) {
    }
  } else if (!sample) {
    request.dump = Dump();
  }
  Request served = std::move(request);
  request_.reset();
  return served;
}

std::optional<v1::Stack> PythonMailbox::Stack(const v1::StackRequest& request) {
  const Request served = Serve(request.sample());
  if (!served.dump) return std::nullopt;

  v1::Stack stack;
  stack.set_in_data_loader(served.in_data_loader);
  stack.set_text(StackText(*served.dump, library_prefixes_));
  for (const auto& [pid, dump] : served.workers) {
    const std::string frames =
        dump.empty() ? "it did not answer" : StackText(dump, library_prefixes_);
    absl::StrAppend(stack.mutable_text(), "\nits DataLoader's worker (pid ", pid, "):\n  ",
                    absl::StrReplaceAll(frames, {{"\n", "\n  "}}));
  }
  return stack;
}

std::optional<Finding> PythonMailbox::NextFinding() {
  const MutexLock lock(mutex_);
  while (!closed_ && findings_.empty()) changed_.Wait(mutex_);
  if (findings_.empty()) return std::nullopt;
  Finding finding = std::move(findings_.front());
  findings_.pop_front();
  return finding;
}

bool PythonMailbox::AwaitStackRequest() {
  const MutexLock lock(mutex_);
  while (!closed_ && (!request_ || request_->dump)) changed_.Wait(mutex_);
  return !closed_;
}

bool PythonMailbox::DumpStack() {
  const MutexLock lock(mutex_);
  if (!request_) return false;
  request_->dump = Dump();
  changed_.NotifyAll();
  return !request_->sample;
}

void PythonMailbox::Answer(bool in_data_loader, std::vector<std::pair<int, std::string>> workers) {
  const MutexLock lock(mutex_);
  if (!request_ || !request_->dump) return;
  request_->answered = true;
  request_->in_data_loader = in_data_loader;
  request_->workers = std::move(workers);
  changed_.NotifyAll();
}

void PythonMailbox::Close() {
  const MutexLock lock(mutex_);
  closed_ = true;
  changed_.NotifyAll();
}

std::string PythonMailbox::Dump() const {
  struct sigaction current = {};
  sigaction(signal_, nullptr, &current);
  // If the script has installed its own handler for the signal, raising it would run that handler.
  if (current.sa_handler != faulthandler_action_.sa_handler) return "";
  if (ftruncate(file_, 0) != 0 || lseek(file_, 0, SEEK_SET) != 0) return "";
  sigset_t stack_signal;
  sigemptyset(&stack_signal);
  sigaddset(&stack_signal, signal_);
  pthread_sigmask(SIG_UNBLOCK, &stack_signal, nullptr);
  // This sends the signal to the calling thread, so none of the script's system calls is
  // interrupted.
  std::raise(signal_);

  std::string dump(kMaxDumpBytes, '\0');
  const ssize_t size = pread(file_, dump.data(), dump.size(), 0);
  dump.resize(size < 0 ? 0 : size);
  return dump;
}

}  // namespace gradsync::internal
