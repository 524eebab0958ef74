// A host's first member creates the memory, and sends its descriptors to each other member of the
// host over a Unix datagram socket with a random abstract name. A call to Exchange() separates each
// stage from the next, so no socket call ever has to block.
#include "client/transport/shm/hosts.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <climits>
#include <cstring>
#include <fstream>
#include <map>
#include <random>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "client/transport/support/backend.h"
#include "common/status_macros.h"

namespace gradsync::internal {
namespace {

struct RegionFiles {
  FileDescriptor memory;
  FileDescriptor presence;
};

// Returns a string that is equal for processes with the same kernel, network namespace, user and
// host name. Such processes can reach each other's abstract sockets, and are allowed to share
// memory.
std::string HostIdentity() {
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  struct stat network = {};
  stat("/proc/self/ns/net", &network);
  std::array<char, HOST_NAME_MAX + 1> name = {};
  gethostname(name.data(), HOST_NAME_MAX);
  return absl::StrCat(boot, "/", network.st_ino, "/", geteuid(), "/", name.data());
}

sockaddr_un AddressOf(const std::string& name) {
  sockaddr_un address = {.sun_family = AF_UNIX};
  name.copy(&address.sun_path[1], sizeof(address.sun_path) - 1);
  return address;
}

absl::StatusOr<FileDescriptor> OpenSocket(const std::string& name) {
  FileDescriptor local_socket(socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  if (local_socket.get() < 0) return ErrorFromErrno("socket");
  const int on = 1;
  const sockaddr_un address = AddressOf(name);
  if (setsockopt(local_socket.get(), SOL_SOCKET, SO_PASSCRED, &on, sizeof(on)) != 0 ||
      bind(local_socket.get(), reinterpret_cast<const sockaddr*>(&address), sizeof(address)) != 0) {
    return ErrorFromErrno("bind");
  }
  return local_socket;
}

absl::StatusOr<RegionFiles> CreateFiles(std::size_t bytes) {
  // Growing a file beyond this limit would raise SIGXFSZ, which ends the process.
  if (rlimit limit = {}; getrlimit(RLIMIT_FSIZE, &limit) == 0 && limit.rlim_cur < bytes) {
    return absl::UnavailableError(absl::StrCat("ulimit -f allows less than ", bytes, " bytes"));
  }
  RegionFiles files{FileDescriptor(memfd_create("gradsync", MFD_CLOEXEC)),
                    FileDescriptor(memfd_create("gradsync-presence", MFD_CLOEXEC))};
  if (files.memory.get() < 0 || files.presence.get() < 0) return ErrorFromErrno("memfd_create");
  if (fchmod(files.memory.get(), S_IRUSR | S_IWUSR) != 0) return ErrorFromErrno("fchmod");
  // Allocate all pages now. If memory ran out when a page was first touched, the process would get
  // SIGBUS.
  if (fallocate(files.memory.get(), 0, 0, static_cast<off_t>(bytes)) != 0) {
    return ErrorFromErrno("fallocate");
  }
  return files;
}

using Descriptors = std::array<int, 2>;

// A message of one byte for sendmsg() and recvmsg(), with room for two descriptors and the sender's
// credentials. It points into itself, so it cannot be copied.
struct DescriptorMessage {
  DescriptorMessage() = default;
  DescriptorMessage(const DescriptorMessage&) = delete;
  DescriptorMessage& operator=(const DescriptorMessage&) = delete;

  alignas(cmsghdr)
      std::array<char, CMSG_SPACE(sizeof(Descriptors)) + CMSG_SPACE(sizeof(ucred))> control = {};
  char byte = 0;
  iovec body = {&byte, 1};
  msghdr header = {.msg_iov = &body,
                   .msg_iovlen = 1,
                   .msg_control = control.data(),
                   .msg_controllen = control.size()};
};

absl::Status SendFiles(const FileDescriptor& from, const std::string& to,
                       const RegionFiles& files) {
  DescriptorMessage message;
  sockaddr_un address = AddressOf(to);
  message.header.msg_name = &address;
  message.header.msg_namelen = sizeof(address);
  message.header.msg_controllen = CMSG_SPACE(sizeof(Descriptors));
  const cmsghdr rights = {CMSG_LEN(sizeof(Descriptors)), SOL_SOCKET, SCM_RIGHTS};
  const Descriptors descriptors = {files.memory.get(), files.presence.get()};
  std::memcpy(message.control.data(), &rights, sizeof(rights));
  std::memcpy(&message.control[CMSG_LEN(0)], descriptors.data(), sizeof(descriptors));
  return sendmsg(from.get(), &message.header, MSG_NOSIGNAL) < 0 ? ErrorFromErrno("sendmsg")
                                                                : absl::OkStatus();
}

// Takes the two descriptors from the socket's queue. Any process can write to an abstract socket,
// so messages from other users are discarded.
absl::StatusOr<RegionFiles> ReceiveFiles(const FileDescriptor& local_socket) {
  while (true) {
    DescriptorMessage message;
    if (recvmsg(local_socket.get(), &message.header, MSG_CMSG_CLOEXEC) < 0)
      return ErrorFromErrno("recvmsg");
    std::vector<FileDescriptor> files;
    ucred sender = {.uid = static_cast<uid_t>(-1)};
    for (cmsghdr* part = CMSG_FIRSTHDR(&message.header); part != nullptr;
         part = CMSG_NXTHDR(&message.header, part)) {
      if (part->cmsg_type == SCM_CREDENTIALS) std::memcpy(&sender, CMSG_DATA(part), sizeof(sender));
      if (part->cmsg_type != SCM_RIGHTS) continue;
      for (std::size_t at = 0; CMSG_LEN(at) < part->cmsg_len; at += sizeof(int)) {
        int descriptor = -1;
        std::memcpy(&descriptor, CMSG_DATA(part) + at, sizeof(int));
        files.emplace_back(descriptor);
      }
    }
    if (sender.uid == getuid() && files.size() == 2) {
      return RegionFiles{std::move(files[0]), std::move(files[1])};
    }
  }
}

// What each member tells the others in the first exchange.
struct Contact {
  std::string socket_name;
  std::string host;
};

Hosts GroupByHost(const std::vector<Contact>& contacts, int member) {
  Hosts hosts;
  std::map<std::string, int> known;
  for (int other = 0; other < std::ssize(contacts); ++other) {
    const auto [entry, is_new] = known.try_emplace(contacts[other].host, hosts.members.size());
    if (is_new) hosts.members.emplace_back();
    if (other == member) {
      hosts.own_host = entry->second;
      hosts.local_index = static_cast<int>(hosts.members[hosts.own_host].size());
    }
    hosts.members[entry->second].push_back(other);
  }
  return hosts;
}

Hosts WithoutSharedMemory(const TransportOptions& options, std::string obstacle) {
  Hosts hosts{.own_host = options.member, .obstacle = std::move(obstacle)};
  for (int member = 0; member < options.size; ++member) hosts.members.push_back({member});
  return hosts;
}

// `problems` holds an error text for each member, empty if that member succeeded. Describes the
// first error, or returns an empty string.
std::string FirstProblem(const std::vector<std::string>& problems) {
  const auto found = std::ranges::find_if_not(problems, &std::string::empty);
  if (found == problems.end()) return "";
  return absl::StrCat("on member ", found - problems.begin(), ", ", *found);
}

}  // namespace

absl::StatusOr<Hosts> ShareMemory(const TransportOptions& options, Monitor& monitor, bool has_gloo,
                                  const std::function<std::size_t(int)>& bytes_for) {
  std::random_device random;
  const std::string name = absl::StrFormat("gradsync-%08x%08x%08x", random(), random(), random());
  const absl::StatusOr<FileDescriptor> local_socket =
      options.shared_memory ? OpenSocket(name) : absl::CancelledError("it is turned off");
  const std::string host = options.host.empty() ? HostIdentity() : options.host;
  GRADSYNC_ASSIGN_OR_RETURN(
      std::vector<std::string> replies,
      Exchange(options, monitor,
               absl::StrCat(name, "\n", local_socket.status().message(), "\n",
                            has_gloo ? "" : "gradsync was built without Gloo", "\n", host)));
  std::vector<Contact> contacts;
  std::vector<std::string> gloo_problems;
  for (std::string& text : replies) {
    std::vector<std::string> lines = absl::StrSplit(text, absl::MaxSplits('\n', 3));
    lines.resize(4);
    contacts.push_back({lines[0], lines[3]});
    gloo_problems.push_back(lines[2]);
    text = lines[1];
  }
  Hosts hosts = GroupByHost(contacts, options.member);
  // If each member is alone on its host, there is nothing to share.
  if (options.size > 1 && std::ssize(hosts.members) == options.size) return hosts;
  if (std::string problem = FirstProblem(replies); !problem.empty())
    return WithoutSharedMemory(options, problem);
  if (std::string problem = FirstProblem(gloo_problems);
      !problem.empty() && hosts.members.size() > 1)
    return WithoutSharedMemory(options, problem);

  const std::vector<int>& neighbours = hosts.members[hosts.own_host];
  const std::size_t bytes = bytes_for(static_cast<int>(neighbours.size()));
  absl::StatusOr<RegionFiles> files = hosts.local_index == 0 ? CreateFiles(bytes) : RegionFiles();
  for (std::size_t local_index = 1;
       hosts.local_index == 0 && local_index < neighbours.size() && files.ok(); ++local_index) {
    const absl::Status sent =
        SendFiles(*local_socket, contacts[neighbours[local_index]].socket_name, *files);
    if (!sent.ok()) files = sent;
  }
  GRADSYNC_ASSIGN_OR_RETURN(replies,
                            Exchange(options, monitor, std::string(files.status().message())));
  if (std::string problem = FirstProblem(replies); !problem.empty())
    return WithoutSharedMemory(options, problem);

  if (hosts.local_index != 0) files = ReceiveFiles(*local_socket);
  auto region =
      files.ok() ? Region::Map(files->memory, bytes, std::move(files->presence), hosts.local_index)
                 : files.status();
  GRADSYNC_ASSIGN_OR_RETURN(replies,
                            Exchange(options, monitor, std::string(region.status().message())));
  if (std::string problem = FirstProblem(replies); !problem.empty())
    return WithoutSharedMemory(options, problem);
  hosts.region = *std::move(region);
  return hosts;
}

}  // namespace gradsync::internal
