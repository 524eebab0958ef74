// Real processes for the client's tests.
#ifndef GRADSYNC_TESTS_CLIENT_API_PROCESS_H_
#define GRADSYNC_TESTS_CLIENT_API_PROCESS_H_

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <string>
#include <vector>

#include "gtest/gtest.h"

namespace gradsync::testing {

// A child with the given environment alone. Its stdout and stderr are read as one.
class Process {
 public:
  explicit Process(std::vector<std::string> arguments, std::vector<std::string> environment = {}) {
    std::array<int, 2> ends = {};
    EXPECT_EQ(pipe2(ends.data(), O_CLOEXEC), 0);
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, ends[1], STDOUT_FILENO);
    posix_spawn_file_actions_adddup2(&actions, ends[1], STDERR_FILENO);
    environment.emplace_back("GLOO_SOCKET_IFNAME=lo");
    EXPECT_EQ(posix_spawn(&pid_, arguments[0].c_str(), &actions, nullptr,
                          Pointers(arguments).data(), Pointers(environment).data()),
              0);
    posix_spawn_file_actions_destroy(&actions);
    close(ends[1]);
    output_ = ends[0];
  }

  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;

  ~Process() {
    Signal(SIGKILL);
    if (pid_ > 0) waitpid(pid_, nullptr, 0);
    close(output_);
  }

  void Signal(int number) const {
    if (pid_ > 0) kill(pid_, number);
  }

  // Without its newline; empty at the end of the output.
  [[nodiscard]] std::string ReadLine() const {
    std::string line;
    for (char next = 0; read(output_, &next, 1) == 1 && next != '\n';) line += next;
    return line;
  }

  struct Ending {
    int code;  // Negative for a signal.
    std::string output;
  };

  Ending Wait() {
    std::string output;
    for (char next = 0; read(output_, &next, 1) == 1;) output += next;
    int status = 0;
    waitpid(pid_, &status, 0);
    pid_ = 0;
    return {WIFEXITED(status) ? WEXITSTATUS(status) : -WTERMSIG(status), output};
  }

 private:
  static std::vector<char*> Pointers(std::vector<std::string>& strings) {
    std::vector<char*> pointers(strings.size() + 1);
    for (std::size_t i = 0; i < strings.size(); ++i) pointers[i] = strings[i].data();
    return pointers;
  }

  pid_t pid_ = 0;
  int output_ = -1;
};

// A real gradsyncd, which must end cleanly: that is where its sanitizers report.
class Daemon {
 public:
  Daemon() {
    const std::string line = process_.ReadLine();
    address_ = line.substr(line.rfind(' ') + 1);
  }

  ~Daemon() {
    if (killed_) return;
    process_.Signal(SIGTERM);
    const Process::Ending ending = process_.Wait();
    EXPECT_EQ(ending.code, 0) << ending.output;
  }

  [[nodiscard]] const std::string& address() const { return address_; }

  void Kill() {
    process_.Signal(SIGKILL);
    killed_ = true;
  }

 private:
  Process process_{{GRADSYNCD, "--listen", "127.0.0.1:0", "--owner-pid", std::to_string(getpid())}};
  std::string address_;
  bool killed_ = false;
};

}  // namespace gradsync::testing

#endif  // GRADSYNC_TESTS_CLIENT_API_PROCESS_H_
