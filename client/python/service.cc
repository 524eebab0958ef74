#include "client/python/service.h"

#include <pthread.h>
#include <unistd.h>

#include <chrono>
#include <cstddef>
#include <utility>

#include "client/python/stack_text.h"

namespace gradsync::internal {
namespace {

constexpr std::chrono::milliseconds kPatienceForTheGil{300};
constexpr std::size_t kMaxDumpBytes = 1U << 20U;

}  // namespace

Service::Service(int signal, int file, std::vector<std::string> library_prefixes)
    : signal_(signal), file_(file), library_prefixes_(std::move(library_prefixes)) {
  sigaction(signal_, nullptr, &handler_);
}

void Service::Post(const Finding& finding) {
  const std::scoped_lock lock(mutex_);
  findings_.push_back(finding);
  changed_.notify_all();
}

std::string Service::Stack() {
  std::unique_lock lock(mutex_);
  stack_wanted_ = true;
  changed_.notify_all();
  changed_.wait_for(lock, kPatienceForTheGil, [&] { return !stack_wanted_; });
  if (std::exchange(stack_wanted_, false)) dump_ = Dump();
  return StackText(std::exchange(dump_, {}), library_prefixes_);
}

void Service::Await() {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return closed_ || stack_wanted_ || !findings_.empty(); });
}

std::optional<Finding> Service::Take() {
  const std::scoped_lock lock(mutex_);
  if (std::exchange(stack_wanted_, false)) {
    dump_ = Dump();
    changed_.notify_all();
  }
  if (findings_.empty()) return std::nullopt;
  Finding finding = std::move(findings_.front());
  findings_.pop_front();
  return finding;
}

void Service::Close() {
  const std::scoped_lock lock(mutex_);
  closed_ = true;
  changed_.notify_all();
}

bool Service::done() const {
  const std::scoped_lock lock(mutex_);
  return closed_ && findings_.empty();
}

// The signal goes to the calling thread, so it interrupts no system call of the script's.
std::string Service::Dump() const {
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
