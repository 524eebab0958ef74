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

constexpr std::chrono::milliseconds kPatienceForTheGil{300};
constexpr std::chrono::milliseconds kPatienceForWorkers{400};
constexpr std::size_t kMaxDumpBytes = 1U << 20U;

}  // namespace

PythonMailbox::PythonMailbox(int signal, int file, std::vector<std::string> library_prefixes)
    : signal_(signal), file_(file), library_prefixes_(std::move(library_prefixes)) {
  sigaction(signal_, nullptr, &handler_);
}

void PythonMailbox::Post(const Finding& finding) {
  const std::scoped_lock lock(mutex_);
  findings_.push_back(finding);
  changed_.notify_all();
}

std::optional<v1::Stack> PythonMailbox::Stack(const v1::StackRequest& request) {
  std::unique_lock lock(mutex_);
  Request& open = request_.emplace(Request{.sample = request.sample()});
  changed_.notify_all();
  if (changed_.wait_for(lock, kPatienceForTheGil, [&] { return open.dump.has_value(); })) {
    changed_.wait_for(lock, kPatienceForWorkers, [&] { return open.answered; });
  } else if (!request.sample()) {
    open.dump = Dump();
  }
  const Request served = std::move(open);
  request_.reset();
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
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return closed_ || !findings_.empty(); });
  if (findings_.empty()) return std::nullopt;
  Finding finding = std::move(findings_.front());
  findings_.pop_front();
  return finding;
}

bool PythonMailbox::AwaitStackRequest() {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return closed_ || (request_ && !request_->dump); });
  return !closed_;
}

bool PythonMailbox::DumpStack() {
  const std::scoped_lock lock(mutex_);
  if (!request_) return false;
  request_->dump = Dump();
  changed_.notify_all();
  return !request_->sample;
}

void PythonMailbox::Answer(bool in_data_loader, std::vector<std::pair<int, std::string>> workers) {
  const std::scoped_lock lock(mutex_);
  if (!request_ || !request_->dump) return;
  request_->answered = true;
  request_->in_data_loader = in_data_loader;
  request_->workers = std::move(workers);
  changed_.notify_all();
}

void PythonMailbox::Close() {
  const std::scoped_lock lock(mutex_);
  closed_ = true;
  changed_.notify_all();
}

// The signal goes to the calling thread, so it interrupts no system call of the script's.
std::string PythonMailbox::Dump() const {
  struct sigaction current = {};
  sigaction(signal_, nullptr, &current);
  // The script has taken the signal for itself.
  if (current.sa_handler != handler_.sa_handler) return "";
  if (ftruncate(file_, 0) != 0 || lseek(file_, 0, SEEK_SET) != 0) return "";
  sigset_t only_ours;
  sigemptyset(&only_ours);
  sigaddset(&only_ours, signal_);
  pthread_sigmask(SIG_UNBLOCK, &only_ours, nullptr);
  std::raise(signal_);

  std::string dump(kMaxDumpBytes, '\0');
  const ssize_t size = pread(file_, dump.data(), dump.size(), 0);
  dump.resize(size < 0 ? 0 : size);
  return dump;
}

}  // namespace gradsync::internal
