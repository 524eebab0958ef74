// A host's first member creates the memory, and sends its descriptors to each other member of the
// host over a Unix datagram socket with a random abstract name. A call to Exchange() separates each
// stage from the next, so no socket call ever has to block.
#include "client/transport/shm/region.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <climits>
#include <cstring>
#include <fstream>
#include <map>
#include <random>
#include <system_error>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "client/transport/support/backend.h"
#include "common/status_macros.h"

namespace gradsync::internal {
namespace {

struct Files {
  File memory;
  File presence;
};

absl::Status Failed(const char* call) {
  return absl::UnavailableError(absl::StrCat(call, ": ", std::generic_category().message(errno)));
}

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

sockaddr_un AddressOf(const std::string& mailbox) {
  sockaddr_un address = {.sun_family = AF_UNIX};
  mailbox.copy(&address.sun_path[1], sizeof(address.sun_path) - 1);
  return address;
}

absl::StatusOr<File> OpenMailbox(const std::string& name) {
  File mailbox(socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  if (mailbox.get() < 0) return Failed("socket");
  const int on = 1;
  const sockaddr_un address = AddressOf(name);
  if (setsockopt(mailbox.get(), SOL_SOCKET, SO_PASSCRED, &on, sizeof(on)) != 0 ||
      bind(mailbox.get(), reinterpret_cast<const sockaddr*>(&address), sizeof(address)) != 0) {
    return Failed("bind");
  }
  return mailbox;
}

absl::StatusOr<Files> CreateFiles(std::size_t bytes) {
  // Growing a file beyond this limit would raise SIGXFSZ, which ends the process.
  if (rlimit limit = {}; getrlimit(RLIMIT_FSIZE, &limit) == 0 && limit.rlim_cur < bytes) {
    return absl::UnavailableError(absl::StrCat("ulimit -f allows less than ", bytes, " bytes"));
  }
  Files files{File(memfd_create("gradsync", MFD_CLOEXEC)),
              File(memfd_create("gradsync-presence", MFD_CLOEXEC))};
  if (files.memory.get() < 0 || files.presence.get() < 0) return Failed("memfd_create");
  if (fchmod(files.memory.get(), S_IRUSR | S_IWUSR) != 0) return Failed("fchmod");
  // Allocate all pages now. If memory ran out when a page was first touched, the process would get
  // SIGBUS.
  if (fallocate(files.memory.get(), 0, 0, static_cast<off_t>(bytes)) != 0) {
    return Failed("fallocate");
  }
  return files;
}

using Descriptors = std::array<int, 2>;

// A message of one byte for sendmsg() and recvmsg(), with room for two descriptors and the sender's
// credentials. It points into itself, so it cannot be copied.
struct Letter {
  Letter() = default;
  Letter(const Letter&) = delete;
  Letter& operator=(const Letter&) = delete;

  alignas(cmsghdr)
      std::array<char, CMSG_SPACE(sizeof(Descriptors)) + CMSG_SPACE(sizeof(ucred))> control = {};
  char byte = 0;
  iovec body = {&byte, 1};
  msghdr header = {.msg_iov = &body,
                   .msg_iovlen = 1,
                   .msg_control = control.data(),
                   .msg_controllen = control.size()};
};

absl::Status Send(const File& from, const std::string& to, const Files& files) {
  Letter letter;
  sockaddr_un address = AddressOf(to);
  letter.header.msg_name = &address;
  letter.header.msg_namelen = sizeof(address);
  letter.header.msg_controllen = CMSG_SPACE(sizeof(Descriptors));
  const cmsghdr rights = {CMSG_LEN(sizeof(Descriptors)), SOL_SOCKET, SCM_RIGHTS};
  const Descriptors descriptors = {files.memory.get(), files.presence.get()};
  std::memcpy(letter.control.data(), &rights, sizeof(rights));
  std::memcpy(&letter.control[CMSG_LEN(0)], descriptors.data(), sizeof(descriptors));
  return sendmsg(from.get(), &letter.header, MSG_NOSIGNAL) < 0 ? Failed("sendmsg")
                                                               : absl::OkStatus();
}

// Takes the two descriptors from the socket's queue. Any process can write to an abstract socket,
// so messages from other users are discarded.
absl::StatusOr<Files> Receive(const File& mailbox) {
  while (true) {
    Letter letter;
    if (recvmsg(mailbox.get(), &letter.header, MSG_CMSG_CLOEXEC) < 0) return Failed("recvmsg");
    std::vector<File> files;
    ucred sender = {.uid = static_cast<uid_t>(-1)};
    for (cmsghdr* part = CMSG_FIRSTHDR(&letter.header); part != nullptr;
         part = CMSG_NXTHDR(&letter.header, part)) {
      if (part->cmsg_type == SCM_CREDENTIALS) std::memcpy(&sender, CMSG_DATA(part), sizeof(sender));
      if (part->cmsg_type != SCM_RIGHTS) continue;
      for (std::size_t at = 0; CMSG_LEN(at) < part->cmsg_len; at += sizeof(int)) {
        int descriptor = -1;
        std::memcpy(&descriptor, CMSG_DATA(part) + at, sizeof(int));
        files.emplace_back(descriptor);
      }
    }
    if (sender.uid == getuid() && files.size() == 2) {
      return Files{std::move(files[0]), std::move(files[1])};
    }
  }
}

struct flock SeatLock(int seat) {
  return {.l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = seat, .l_len = 1};
}

// What each member tells the others in the first exchange.
struct Card {
  std::string mailbox;
  std::string host;
};

Hosts GroupByHost(const std::vector<Card>& cards, int member) {
  Hosts hosts;
  std::map<std::string, int> known;
  for (int other = 0; other < std::ssize(cards); ++other) {
    const auto [entry, is_new] = known.try_emplace(cards[other].host, hosts.members.size());
    if (is_new) hosts.members.emplace_back();
    if (other == member) {
      hosts.own = entry->second;
      hosts.seat = static_cast<int>(hosts.members[hosts.own].size());
    }
    hosts.members[entry->second].push_back(other);
  }
  return hosts;
}

Hosts Apart(const TransportOptions& options, std::string obstacle) {
  Hosts hosts{.own = options.member, .obstacle = std::move(obstacle)};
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

File::~File() {
  if (descriptor_ >= 0) close(descriptor_);
}

// Presence is shown by a POSIX record lock, because such a lock ends when its process does, and a
// forked child does not inherit it.
absl::StatusOr<std::unique_ptr<Region>> Region::Map(const File& memory, std::size_t bytes,
                                                    File presence, int seat) {
  struct flock lock = SeatLock(seat);
  if (fcntl(presence.get(), F_SETLK, &lock) != 0) return Failed("fcntl");
  void* const data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, memory.get(), 0);
  if (data == MAP_FAILED) return Failed("mmap");
  madvise(data, bytes, MADV_DONTFORK);
  return std::unique_ptr<Region>(
      new Region(static_cast<std::byte*>(data), bytes, std::move(presence)));
}

Region::~Region() { munmap(data_, bytes_); }

bool Region::IsPresent(int seat) const {
  // Unlike F_GETLK, F_OFD_GETLK also sees a lock that another member in this same process holds.
  struct flock lock = SeatLock(seat);
  return fcntl(presence_.get(), F_OFD_GETLK, &lock) != 0 || lock.l_type != F_UNLCK;
}

absl::StatusOr<Hosts> ShareMemory(const TransportOptions& options, Monitor& monitor,
                                  const std::function<std::size_t(int)>& bytes_for) {
  std::random_device random;
  const std::string name = absl::StrFormat("gradsync-%08x%08x%08x", random(), random(), random());
  const absl::StatusOr<File> mailbox =
      options.shared_memory ? OpenMailbox(name) : absl::CancelledError("it is turned off");
  const std::string host = options.host.empty() ? HostIdentity() : options.host;
  GRADSYNC_ASSIGN_OR_RETURN(
      std::vector<std::string> told,
      Exchange(options, monitor, absl::StrCat(name, "\n", mailbox.status().message(), "\n", host)));
  std::vector<Card> cards;
  for (std::string& text : told) {
    std::vector<std::string> lines = absl::StrSplit(text, absl::MaxSplits('\n', 2));
    lines.resize(3);
    cards.push_back({lines[0], lines[2]});
    text = lines[1];
  }
  Hosts hosts = GroupByHost(cards, options.member);
  // If each member is alone on its host, there is nothing to share.
  if (options.size > 1 && std::ssize(hosts.members) == options.size) return hosts;
  if (std::string problem = FirstProblem(told); !problem.empty()) return Apart(options, problem);

  const std::vector<int>& neighbours = hosts.members[hosts.own];
  const std::size_t bytes = bytes_for(static_cast<int>(neighbours.size()));
  absl::StatusOr<Files> files = hosts.seat == 0 ? CreateFiles(bytes) : Files();
  for (std::size_t seat = 1; hosts.seat == 0 && seat < neighbours.size() && files.ok(); ++seat) {
    const absl::Status sent = Send(*mailbox, cards[neighbours[seat]].mailbox, *files);
    if (!sent.ok()) files = sent;
  }
  GRADSYNC_ASSIGN_OR_RETURN(told,
                            Exchange(options, monitor, std::string(files.status().message())));
  if (std::string problem = FirstProblem(told); !problem.empty()) return Apart(options, problem);

  if (hosts.seat != 0) files = Receive(*mailbox);
  auto region = files.ok()
                    ? Region::Map(files->memory, bytes, std::move(files->presence), hosts.seat)
                    : files.status();
  GRADSYNC_ASSIGN_OR_RETURN(told,
                            Exchange(options, monitor, std::string(region.status().message())));
  if (std::string problem = FirstProblem(told); !problem.empty()) return Apart(options, problem);
  hosts.region = *std::move(region);
  return hosts;
}

}  // namespace gradsync::internal
